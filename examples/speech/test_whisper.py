import shutil
import subprocess

import pytest

SENTENCES = [
    "Please turn on the light in the kitchen.",
    "The weather will be cold and windy tomorrow.",
    "How far is it to the nearest station?",
    "She opened the window and looked at the garden.",
]


@pytest.fixture(scope="session")
def infer_dataset(tmp_path_factory):
    """A folder in which each WAV file has its transcript beside it. Use your own recordings in its place."""
    if not shutil.which("espeak-ng"):
        pytest.skip("install espeak-ng, which speaks this example's sentences")
    folder = tmp_path_factory.mktemp("speech")
    for number, sentence in enumerate(SENTENCES):
        subprocess.run(["espeak-ng", "-s", "140", "-w", folder / f"{number}.wav", sentence], check=True)
        (folder / f"{number}.txt").write_text(sentence)
    return folder


@pytest.mark.infer(model="whisper.py")
@pytest.mark.infer_limits(max_wer=0.3, max_cer=0.2)
def test_whisper(infer):
    infer.accuracy("wer", "cer")
