"""The built-in kernels, their mutants, and kernels of a user's own. Seeds and case counts pin each result."""

import json
import subprocess
import sys
import tarfile

import pytest
import tomllib
from conftest import BINARY, ENVIRONMENT, ROOT, RUNS_SLOW_TESTS, cells, sample

MUTANTS = tomllib.loads((ROOT / "kernels/mutants.toml").read_text())
# The shrinker stops above the true minimum on these.
NOT_MINIMAL = {
    "offset-clamped",
    "missing-barrier",
    "v-assumed-dense",
    "large-page-offset-in-32-bits",
    "descale-of-k-ignored",
    "causal-flag-of-first-sequence",
    "no-key-is-key-zero",
    "weights-rounded-toward-zero",
    "mask-column-in-16-bits",
    "pages-in-order",
    "splits-merged-unscaled",
}
# These need several options, or only a size, and no rule gives their numbers. They must not be given another cause.
UNNAMED = {
    "sink-in-every-split",
    "sink-in-split-left-behind",
    "planned-for-48-heads",
    "long-group-decode-drops-batch",
    "backward-long-ragged-tail-nan",
    "backward-half-tile-overflows",
    "hidden-keys-outbid-finite-bias",
}
CHOSEN = [name for name, mutant in MUTANTS.items() if RUNS_SLOW_TESTS or not mutant.get("slow")]


@pytest.mark.parametrize("kernel", ["unfused", "flash", "decode", ROOT / "examples/one_thread_a_row.cu"])
def test_a_correct_kernel_raises_no_alarm_and_is_said_to_run_on_the_virtual_gpu(cli, kernel):
    [backend] = cli.json("run", "--backend", kernel, "--cases", 1500)["backends"]
    assert backend["passed"] > 0.95 * 1500 and backend["device"] == {"virtual": "sm_80"}
    assert all(backend["exercised"].values())


def test_the_kernels_are_right_at_large_indices(cli):
    backends = cli.json("run", "-b", "flash", "-b", "decode", "--large-indices", "--cases", 25)["backends"]
    assert all(each["exercised"]["far-offsets"] and each["exercised"]["many-blocks"] for each in backends)


@pytest.mark.parametrize("name", sample(CHOSEN, 3))
def test_a_mutant_is_caught_shrunk_and_given_its_cause(cli, name):
    flags = ["--fail-fast", "--jobs", 1, "--shrink-time", "10m", *["--large-indices"] * name.startswith("large-")]
    finding = cli.finding(f"mutant-{name}", *flags, cases=30000 if MUTANTS[name].get("slow") else 3000)
    assert finding["cause"] in [MUTANTS[name].get("cause"), *[None] * (name in UNNAMED)], finding["detail"]
    assert name in NOT_MINIMAL or cells(finding) <= 1.1 * MUTANTS[name]["smallest"], finding["case"]
    cli("replay", finding["reproducer"], status=1)
    cli("replay", finding["reproducer"], "--backend", MUTANTS[name]["kernel"])


def test_the_five_field_reports_get_their_answers(cli):
    record = cli.json("replay", ROOT / "corpus/field", status=1)
    causes = {each["reproducer"].rpartition("/")[2]: each["cause"] for each in record["findings"]}
    assert causes == {"scale-missing.json": "scale", "static-cache.json": "padding", "window-exclusive.json": "window"}
    assert [each["passed"] for each in record["backends"] if each["name"] == "flash"] == [2]
    [correct] = cli.json("replay", ROOT / "corpus/field", "--backend", "torch-cpu-flash")["backends"]
    assert correct["passed"] == 5


def test_the_rust_example_passes(tmp_path):
    assert b"No findings in 500" in subprocess.check_output(ROOT / "target/release/examples/rust_backend", cwd=tmp_path)


def test_the_gpu_check_never_passes_emulation_off_as_hardware(tmp_path):
    def check(*flags):
        command = [sys.executable, ROOT / "scripts/gpu-check", BINARY, "--out", tmp_path, *flags]
        return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)

    assert "would not run on a GPU" in check().stderr and not (tmp_path / "hardware.md").exists()
    assert check("--allow-emulation", "--only", "mutant-scale-missing").returncode == 2
    last = (tmp_path / "hardware.md").read_text().splitlines()[-1]
    assert "the virtual GPU, not on hardware" in last and last.endswith("| scale |")
    with tarfile.open(tmp_path / "gpu-check.tar.gz") as archive:
        assert any(name.endswith("run.json") for name in archive.getnames())


def cargo_fuzz(cli, backends):
    env = {"ATTNFUZZ_BACKEND": backends, "ATTNFUZZ_CORPUS": str(cli.folder / "found")}
    (inputs := cli.folder / "inputs").mkdir()
    flags = [inputs, "--", "-seed=1", "-runs=200000", f"-artifact_prefix={cli.folder}/"]
    command = ["cargo", "fuzz", "run", "differential", *flags]
    # The target shares nothing with the main build, and optimising it would take far longer than these runs.
    quick = {"CARGO_PROFILE_RELEASE_OPT_LEVEL": "0"}
    return env, subprocess.run(command, cwd=ROOT, env=ENVIRONMENT | env | quick, capture_output=True, text=True)


def test_cargo_fuzz_finds_a_mutant_and_its_artifact_becomes_a_reproducer(cli):
    env, done = cargo_fuzz(cli, "unfused,mutant-window-zero-is-off")
    assert "mismatch (window)" in done.stderr and "attnfuzz replay " in done.stderr, done.stderr[-3000:]
    [saved], [artifact] = (cli.folder / "found").iterdir(), cli.folder.glob("crash-*")
    [converted] = cli.json("artifact", artifact, env=env, status=1)["findings"]
    assert (
        json.loads((cli.folder / converted["reproducer"]).read_text())["case"] == json.loads(saved.read_text())["case"]
    )

    cli("accept", saved, "--reason", "planted")
    env["ATTNFUZZ_KNOWN"] = str(cli.folder / "known.toml")
    assert "does not fail" in cli("artifact", artifact, env=env, status=2).stderr
    # An entry about another back end excuses nothing here.
    (cli.folder / "known.toml").write_text(
        (cli.folder / "known.toml").read_text().replace('backend = "mutant-window-zero-is-off"', 'backend = "flash"')
    )
    cli("artifact", artifact, env=env, status=1)


@pytest.mark.parametrize(
    ("row", "kind", "words"),
    [
        ("row + (p.kv_len > 4) * 100000 / p.q.row", "out-of-bounds", "past the end of q"),
        ("row / (p.kv_len > 4 ? p.page_size : 1)", "error", "divides an integer by zero"),
    ],
)
def test_a_kernel_that_traps_leaves_a_shrunk_reproducer_under_cargo_fuzz_too(cli, row, kind, words):
    source = (ROOT / "examples/one_thread_a_row.cu").read_text()
    kernel = cli.write("traps.cu", source.replace("(p.q, at.b, at.head, row)", f"(p.q, at.b, at.head, {row})"))
    assert "attnfuzz replay " in cargo_fuzz(cli, str(kernel))[1].stderr
    [finding] = cli.json("replay", "found", status=1)["findings"]
    assert (finding["kind"], cells(finding)) == (kind, 5) and words in finding["detail"]


def test_probe_takes_a_decoding_kernel_and_one_with_no_log_sum_exp(cli):
    decode, unfused = cli.json("probe", "--backend", "decode", "--backend", "unfused")["backends"]
    assert (decode["left_window_edge"], decode["lse_base"], unfused["lse_base"]) == ("included", "natural", "-")
