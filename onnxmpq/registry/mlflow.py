"""MLflow's model registry. A run holds the files, and a model version points to it once they are all there."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxmpq.errors import InputError, first_line
from onnxmpq.registry.releases import Release

EXPERIMENT, TAG, FOLDER = "onnxmpq", "onnxmpq.release", "model"
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}


class MlflowRegistry:
    def __init__(self, uri: str) -> None:
        os.environ.update({name: value for name, value in _SETTINGS.items() if name not in os.environ})
        try:
            import mlflow
        except ImportError as error:
            raise InputError.missing_extra("A registry in MLflow", "mlflow") from error
        self._mlflow, self._uri = mlflow, uri
        with self._calling():
            self._client = mlflow.MlflowClient(uri, uri)
            self._client.search_registered_models(max_results=1)  # fail now, and not after the work

    def add(self, name: str, fill: Callable[[Path], Release]) -> Release:
        client, refusal = self._client, self._mlflow.MlflowException
        with tempfile.TemporaryDirectory(prefix="onnxmpq-") as stage, self._calling():
            release = fill(Path(stage))
            for create, called in (client.create_experiment, EXPERIMENT), (client.create_registered_model, name):
                with suppress(refusal):  # it exists; any other cause shows in the next call
                    create(called)
            if not (experiment := client.get_experiment_by_name(EXPERIMENT)):
                raise refusal(f"it does not allow an experiment named {EXPERIMENT}")
            run = client.create_run(experiment.experiment_id, run_name=name).info
            client.log_artifacts(run.run_id, stage, FOLDER)
            client.log_metric(run.run_id, "error", release.quality.error)
            client.log_metric(run.run_id, "bytes", release.bytes)
            client.set_terminated(run.run_id)
            tags = {TAG: release.model_dump_json(exclude={"version"})}
            made = client.create_model_version(name, f"{run.artifact_uri}/{FOLDER}", run.run_id, tags)
        return release.model_copy(update={"version": int(made.version)})

    def versions(self) -> list[tuple[str, int]]:
        found, token = [], None
        with self._calling():
            while True:
                page = self._client.search_model_versions(f"tag.`{TAG}` LIKE '%'", page_token=token)
                found += [(version.name, int(version.version)) for version in page]
                if not (token := page.token):
                    return sorted(found)

    def read(self, name: str, version: int) -> Release:
        with self._calling():
            return Release.parse(self._client.get_model_version(name, str(version)).tags.get(TAG, ""), name, version)

    @contextmanager
    def files(self, release: Release) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="onnxmpq-", ignore_cleanup_errors=True) as place:
            with self._calling():
                run = self._client.get_model_version(release.name, str(release.version)).run_id or ""
                if self._client.list_artifacts(run, FOLDER):
                    self._client.download_artifacts(run, FOLDER, place)
            yield Path(place) / FOLDER

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except self._mlflow.MlflowException as error:
            message = f"MLflow at {self._uri} failed: {first_line(error)}. Check the address, and that it is running."
            raise InputError(re.sub(r"//[^/\s]*@", "//", message)) from None  # without any password
