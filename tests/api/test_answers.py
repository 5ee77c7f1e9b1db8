"""`infer.accuracy()` on what a `.py` language model answers."""

MODEL = """
    class Echo:
        eos_token = "<end>"

        def generate(self, prompt, max_tokens, ending=""):
            text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
            yield from [" " + text.split()[-1], ending, "<end>", *[" more"] * max_tokens]

    def load(case):
        return Echo()
"""


def test_answers_are_scored_by_any_metric_of_texts(suite):
    suite.write("model.py", MODEL)
    suite.write(
        "asked.jsonl",
        '{"messages": [{"role": "user", "content": "Say Paris"}], "label": "Paris"}\n'
        '{"messages": [{"role": "user", "content": "Say Bern"}], "label": "Rome"}\n',
    )
    suite.test("""
        pytestmark = pytest.mark.infer(model="model.py", dataset="asked.jsonl")

        def length(answers, labels):
            return len("".join(answers))

        def test_scores(infer):
            assert infer.accuracy().exact_match == 0.5
            assert dict(infer.accuracy("squad_f1", "wer", length)) == {
                "squad_f1": 0.5, "wer": 0.5, "length": 9, "samples": 2
            }
            assert infer.accuracy(length, request={"ending": "!"}, label="loud").length == 11
            fixed = lambda outputs, meta: outputs["text"].replace("Bern", "Rome")
            assert infer.accuracy("exact_match", postprocess=fixed, label="fixed").exact_match == 1
            infer.accuracy(max_tokens=1, label="cut")
            assert infer.generate(max_tokens=2).texts == [" Paris", " Bern"]

        @pytest.mark.parametrize("fields", [{"stream": False}, {"seed": object}, "seed"])
        def test_bad_request(infer, fields):
            with pytest.raises(InputError, match="request="):
                infer.accuracy(request=fields)
    """)
    run = suite.run()
    run.assert_outcomes(passed=4)
    assert "2 of 2 answers were cut at 1 tokens" in run.text
