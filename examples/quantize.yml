# A GitHub Actions workflow. It quantizes for the two targets of onnxmpq.toml; a missed budget exits with 3, and fails it.
# Set the variable ONNXMPQ_SOURCE to the git URL and commit of onnxmpq, as in git+https://host/onnxmpq@abc123.
name: quantize
on: pull_request
permissions:
  contents: read
jobs:
  quantize:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$SOURCE"
        env:
          SOURCE: ${{ vars.ONNXMPQ_SOURCE }}
      - run: onnxmpq quantize model.onnx --config onnxmpq.toml
      - if: always()
        run: cat quantized/*/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: quantized
          path: quantized
