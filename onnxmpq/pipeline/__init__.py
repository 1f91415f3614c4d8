"""The job of `quantize`, from the request to the report."""
