"""Bad input gets exit status 2 and a message that names the cause."""

import json

import pytest

NUMPY = "import attnfuzz\n@attnfuzz.backend(arrays='numpy'{})\ndef f({}): ...\n"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def f(q, k, v:", "SyntaxError"),
        ("def g(q, k, v): ...", "no function `f`; it defines g"),
        ("f = 3", "not a function"),
        ("import os; os._exit(3)", "exited with status 3 while starting"),
        (NUMPY.format("", "q, k"), "must take q, k and v"),
        (NUMPY.format("", "q, k, v, *, casual"), "unknown keyword `casual`: did you mean `causal`?"),
        (NUMPY.format("", "q, k, v, is_causal=False"), "did you mean `causal`?"),
        (NUMPY.format(", dtype='f16'", "q, k, v"), "unknown field `dtype`"),
        (NUMPY.format(", dtypes=['fp8']", "q, k, v"), "unknown variant `fp8`"),
        (NUMPY.format(", head_dims=[0]", "q, k, v"), "head_dims"),
    ],
)
def test_a_function_that_cannot_be_used(cli, source, words):
    cli.write("bad.py", source)
    assert words in cli.error("run", "--backend", "bad.py:f")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "-b", "absent.py:f"], "no file `absent.py`"),
        (["run", "-b", "plain.py"], "name the function too"),
        (["run", "-b", "torch-maths"], "did you mean `torch-math`?"),
        (["run", "-b", "plain.py:correct", "--python", "/no/python"], "no Python interpreter `/no/python`"),
        (["run", "-b", "decode", "--q-lens", "100"], "takes no length"),
        (["run", "--shard", "3/3"], "I from 0 to N-1"),
        (["run", "--time", "soon"], "not a time"),
        (["replay", "absent.json"], "no file or folder `absent.json`"),
        (["merge", "."], "no run"),
    ],
)
def test_a_command_that_cannot_start(cli, arguments, words):
    assert words in cli.error(*arguments)


def test_a_kernel_that_does_not_compile(cli):
    cli.write("bad.cu", '//! kernels = ["attention"]\n#include "attnfuzz.cuh"\nnonsense;\n')
    assert "bad.cu(3)" in cli.error("run", "-b", "bad.cu")


def edited(change):
    def edit(text):
        change(file := json.loads(text))
        return json.dumps(file)

    return edit


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "empty"),
        (lambda text: "[" * 100_000, "not a usable reproducer"),
        (edited(lambda file: file.update(version=99)), "upgrade attnfuzz"),
        (edited(lambda file: file["case"]["shape"].update(kv_len=3)), "has 2 rows, but its shape"),
        (edited(lambda file: file["case"]["shape"].update(kv_len=2**40)), "too large"),
        (edited(lambda file: file["case"]["shape"].update(batch=0)), "at least 1"),
        (edited(lambda file: file["case"]["sequences"][0].update(kv_end=9)), "kv_end <= kv_len"),
        (edited(lambda file: file["case"].update(casual=True)), "unknown field `casual`"),
        (edited(lambda file: file["case"].update(maks=None)), "`mask`"),
        (lambda text: text.replace('"causal"', '"softcap": 30, "causal"'), "duplicate field `softcap`"),
        (edited(lambda file: file["case"].update(softcap=-1)), "softcap must be a positive"),
    ],
)
def test_a_damaged_reproducer(cli, damage, words):
    path = cli.folder / cli.finding("mutant-scale-missing", "--fail-fast")["reproducer"]
    path.write_text(damage(path.read_text()))
    assert words in cli.error("replay", path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_reproducer_saved_on_windows_still_replays(cli, encoding):
    path = cli.folder / cli.finding("mutant-scale-missing", "--fail-fast")["reproducer"]
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert cli.json("replay", path, status=1)["findings"][0]["cause"] == "scale"


def test_a_file_in_the_way_is_never_overwritten(cli):
    path = cli.folder / cli.finding("mutant-scale-missing", "--fail-fast")["reproducer"]
    path.write_text("mine")
    assert cli.folder / cli.finding("mutant-scale-missing", "--fail-fast")["reproducer"] != path
    assert path.read_text() == "mine"
