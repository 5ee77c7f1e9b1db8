"""Models in the format of transformers, checked against transformers and PyTorch themselves."""

import shutil
import subprocess
import sys

import pytest
from locations import ROOT
from prerequisites import absent, require_downloads, require_module

# The oracles run inside the suite, so that this process never imports PyTorch.
TINY = """
    import tokenizers, torch, transformers

    def save(folder, kind="LlamaForCausalLM", layers=2):
        words = {word: at for at, word in enumerate("? a b c d e".split())}
        tokeniser = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
        tokeniser.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokeniser).save_pretrained(folder)
        sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, max_position_embeddings=12)
        sizes |= dict(vocab_size=6, num_hidden_layers=layers)
        config = transformers.LlamaConfig(initializer_range=0.5, **sizes)
        torch.manual_seed(0)
        getattr(transformers, kind)(config).save_pretrained(folder)

    save("tiny")
    save("deep", layers=40)
    save("encoder", "LlamaModel")
"""


@pytest.fixture
def language(suite):
    require_module("transformers")
    return suite


def test_smollm_scores_as_transformers_and_torch_do(language):
    require_downloads()
    shutil.copytree(ROOT / "examples/language", language.path, dirs_exist_ok=True)
    assert len((language.path / "test_smollm.py").read_text().splitlines()) <= 12
    language.test("""
        import torch, transformers
        from test_smollm import MODEL

        @pytest.mark.infer(model=MODEL, dataset="prompts.txt", precisions=["bf16"])
        def test_oracles(infer):
            name = MODEL.removeprefix("hf://")
            tokeniser = transformers.AutoTokenizer.from_pretrained(name)
            rows = [tokeniser(line.strip(), return_tensors="pt").input_ids for line in open("prompts.txt")]
            torch.set_num_threads(1)
            with torch.inference_mode():
                model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
                whole = [model(row, labels=row) for row in rows]
            loss = sum(each.loss * (row.numel() - 1) for each, row in zip(whole, rows))
            print(f"ORACLE {(loss / sum(row.numel() - 1 for row in rows)).exp():.7f} ")
            p = torch.cat([each.logits[0] for each in whole]).double().log_softmax(-1)
            q = torch.cat([torch.tensor(infer.run({"input_ids": row.numpy()})["logits"][0]) for row in rows])
            q = q.double().log_softmax(-1)
            divergence = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
            found = infer.agreement()
            assert found.kl_divergence == pytest.approx(divergence.item(), rel=1e-4)
            assert found.top1_agreement == (p.argmax(-1) == q.argmax(-1)).sum().item() / len(p)

        CHAT = [{"role": "user", "content": "What is the capital of France?"}]
        ASKED = Dataset.from_samples([(CHAT, "Paris")])

        @pytest.mark.infer(model=MODEL, dataset=ASKED)
        def test_answer(infer):
            def same(answers, labels):
                return answers == ["The capital of France is Paris."]

            assert infer.accuracy(same).same == 1
    """)
    run = language.run("-s", "test_model.py", "test_smollm.py", "test_precision.py")
    run.assert_outcomes(passed=4)
    expected = float(run.text.partition("ORACLE ")[2].split()[0])
    assert run.rows["test_smollm[torch-fp32-b1]"]["metrics"]["perplexity"] == pytest.approx(
        expected, rel=5e-5
    )


def test_a_folder_is_scored_alike_at_any_batch_size_and_is_paired_with_the_baselines(language):
    subprocess.run([sys.executable, language.write("make.py", TINY)], check=True, capture_output=True)
    language.write("texts.csv", "id;text\n1;a b c d e a\n2;e d\n3;b b c\n")
    language.test("""
        import torch, transformers

        pytestmark = pytest.mark.infer(model="tiny", dataset="texts.csv", max_duration=15)

        @pytest.mark.infer(batches=[1, 2])
        def test_scores(infer):
            infer.accuracy("perplexity")
            infer.agreement("deep")

        def test_timed(infer):
            model = transformers.AutoModelForCausalLM.from_pretrained("tiny")
            greedy = model.generate(torch.tensor([[5, 4]]), max_new_tokens=4, eos_token_id=99)
            assert infer.generate(max_tokens=4).texts[1].split() == ["?abcde"[at] for at in greedy[0, 2:]]

        def test_too_long(infer):
            with pytest.raises(InputError, match="has 6 tokens, 9 more .* and the model takes 12"):
                infer.generate(max_tokens=9)

        @pytest.mark.infer(model="encoder")
        def test_not_causal(infer):
            with pytest.raises(InputError, match="LlamaModel, which is not a causal language model"):
                infer.generate()
    """)
    run = language.run("--infer-save-baseline=base")
    run.assert_outcomes(passed=5)
    one, two = (run.rows[f"test_scores[torch-fp32-b{size}]"]["metrics"] for size in (1, 2))
    for metric in ("perplexity", "kl_divergence", "top1_agreement", "cosine"):
        assert two[metric] == pytest.approx(one[metric], rel=1e-3)

    shutil.copytree(language.path / "deep", language.path / "tiny", dirs_exist_ok=True)
    (row,) = language.run("--infer-baseline=base", "-k", "test_timed").results
    paired = {check["metric"]: check["verdict"] for check in row["checks"] if check["kind"] == "paired"}
    assert "regressed" in paired.values()


def test_whispers_error_rates_are_those_of_jiwer(language):
    require_downloads()
    require_module("jiwer")
    if not shutil.which("espeak-ng"):
        absent("needs espeak-ng")
    shutil.copytree(ROOT / "examples/speech", language.path, dirs_exist_ok=True)
    language.test("""
        import re, jiwer
        from test_whisper import infer_dataset

        def theirs(predictions, labels):
            plain = lambda text: " ".join(re.findall(r"\\w+", text.lower()))
            truths, guesses = list(map(plain, labels)), list(map(plain, predictions))
            return {"words": jiwer.wer(truths, guesses), "characters": jiwer.cer(truths, guesses)}

        @pytest.mark.infer(model="whisper.py")
        def test_oracle(infer):
            found = infer.accuracy("wer", "cer", theirs)
            assert (found.wer, found.cer) == (found.words, found.characters)
    """)
    language.run().assert_outcomes(passed=2)


def test_a_language_model_that_also_sees_images_is_scored_as_transformers_does(language):
    language.write("texts.txt", "a b c d\n")
    language.test(
        TINY.partition('    save("tiny")')[0]
        + """
    save("qwen")
    text = dict(vocab_size=6, hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=8)
    text |= dict(num_attention_heads=2, num_key_value_heads=1, layer_types=["full_attention"])
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=16)
    config = transformers.Qwen3_5Config(text_config=text | dict(initializer_range=0.5), vision_config=vision)
    MODEL = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    MODEL.save_pretrained("qwen")

    @pytest.mark.infer(model="qwen", dataset="texts.txt")
    def test_it(infer):
        ids = torch.tensor(infer.run("a b c d")["input_ids"])
        expected = MODEL(input_ids=ids, labels=ids).loss.exp().item()
        assert infer.accuracy("perplexity").perplexity == pytest.approx(expected, rel=1e-4)
    """
    )
    language.run().assert_outcomes(passed=1)
