# A GitHub Actions workflow. Every Monday it audits the released models on fresh.npz; a drift exits with 3, and fails it.
name: audit
on:
  schedule:
    - cron: "0 6 * * 1"
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "onnxmpq[mlflow] @ $SOURCE"
        env:
          SOURCE: ${{ vars.ONNXMPQ_SOURCE }}
      - run: onnxmpq audit --data fresh.npz
        env:
          ONNXMPQ_REGISTRY: ${{ secrets.MLFLOW_ADDRESS }}
          ONNXMPQ_WEBHOOK: ${{ secrets.AUDIT_WEBHOOK }}
