"""The jobs other than `quantize`."""
