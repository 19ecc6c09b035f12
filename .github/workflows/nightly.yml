name: nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
env:
  DO_NOT_TRACK: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  shard:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        shard: [0, 1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: scripts/setup && cargo build --release --locked
      - uses: actions/cache/restore@v4
        with:
          path: |
            corpus/found
            reports/runs
          key: campaign-${{ github.run_id }}
          restore-keys: campaign-
      # Findings are for the merging job to judge.
      - run: >
          target/release/attnfuzz campaign nightly.toml --python .venv/bin/python --seed ${{ github.run_number }}
          --shard ${{ matrix.shard }}/${{ strategy.job-total }} --reports shards || [ $? = 1 ]
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: |
            shards
            corpus/found
            known.toml

  merge:
    needs: shard
    if: always()
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: cargo build --release --locked
      - uses: actions/cache/restore@v4
        with:
          path: |
            corpus/found
            reports/runs
          key: campaign-${{ github.run_id }}
          restore-keys: campaign-
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          merge-multiple: true
      - run: target/release/attnfuzz merge shards
      - if: always()
        run: cat "$(find reports/runs -name summary.md | sort | tail -n 1)" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: |
            corpus/found
            reports/runs
          key: campaign-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports
          path: reports/runs

  libfuzzer:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: cargo install --locked cargo-fuzz
      - uses: actions/cache/restore@v4
        with:
          path: fuzz/corpus
          key: libfuzzer-${{ github.run_id }}
          restore-keys: libfuzzer-
      - run: cargo fuzz run differential -- -max_total_time=1800
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: fuzz/corpus
          key: libfuzzer-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: libfuzzer-findings
          path: |
            corpus/found
            fuzz/artifacts
