"""MLflow's model registry. A run holds the files, and a model version points to it once they are all there.

The experiment's tags remember each number that was issued, when its version or its whole model is gone.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxmpq import scratch
from onnxmpq.errors import InputError, first_line
from onnxmpq.registry.releases import Damaged, Release, gaps

EXPERIMENT, TAG, FOLDER = "onnxmpq", "onnxmpq.release", "model"
ISSUED, RETIRED = "onnxmpq.issued.", "onnxmpq.retired."
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}
_REACH = "Check the address, and that it is running."
_RECORD = "Check that its database can be written, and that your account may write to it."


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

    def check_writable(self, name: str) -> None:
        """Only a write shows it. The run that takes the write is deleted again."""
        with self._calling("cannot record a release", _RECORD):
            run = self._client.create_run(self._experiment(), run_name=f"{name}: write check").info
            try:
                with scratch.Folder() as stage:
                    (stage / "write-check").touch()
                    self._store(run, stage)
            finally:
                self._client.delete_run(run.run_id)

    def add(self, name: str, fill: Callable[[Path], Release]) -> Release:
        client = self._client
        with scratch.Folder() as stage:
            release = fill(stage)
            with self._calling("cannot record a release", _RECORD):
                experiment = self._experiment()
                self._create(client.create_registered_model, name)
                run = client.create_run(experiment, run_name=name).info
                self._store(run, stage)
                client.log_metric(run.run_id, "error", release.quality.error)
                client.log_metric(run.run_id, "bytes", release.bytes)
                client.set_terminated(run.run_id)
                issued = self._issued()
                version = self._claim(name, run, max((x for known, x in issued if known == name), default=0))
                client.set_model_version_tag(name, str(version), TAG, release.model_dump_json(exclude={"version"}))
                for known in {(name, version), *issued} - self._marked(ISSUED):
                    self._mark(experiment, ISSUED, *known)
        return release.model_copy(update={"version": version})

    def versions(self) -> list[tuple[str, int]]:
        with self._calling():
            return sorted(self._issued() - self._marked(RETIRED))

    def read(self, name: str, version: int) -> Release:
        with self._calling(absent=Damaged.deleted(name, version)):
            return Release.parse(self._client.get_model_version(name, str(version)).tags.get(TAG, ""), name, version)

    @contextmanager
    def files(self, release: Release) -> Iterator[Path]:
        fix = "Check that its artifact store can be read from here."
        with scratch.Folder() as place:
            with self._calling(f"cannot hand out {release}", fix, Damaged.deleted(release.name, release.version)):
                run = self._client.get_model_version(release.name, str(release.version)).run_id or ""
                if self._client.list_artifacts(run, FOLDER):
                    self._client.download_artifacts(run, FOLDER, str(place))
            yield place / FOLDER

    def retire(self, name: str, version: int) -> None:
        with self._calling("cannot record it", _RECORD):
            for kind in ISSUED, RETIRED:
                self._mark(self._experiment(), kind, name, version)

    def _experiment(self) -> str:
        """Its id, once it is there to be written to."""
        if not self._client.get_experiment_by_name(EXPERIMENT):
            self._create(self._client.create_experiment, EXPERIMENT)
        if not (found := self._client.get_experiment_by_name(EXPERIMENT)):
            raise self._refusal(f"hides the experiment {EXPERIMENT} from your account. Ask for the right to edit it.")
        if found.lifecycle_stage != "active":
            raise self._refusal(
                f"has deleted the experiment {EXPERIMENT}, which holds the releases. Restore it with "
                f"`mlflow experiments restore --experiment-id {found.experiment_id}`, with MLFLOW_TRACKING_URI set."
            )
        return str(found.experiment_id)

    def _create(self, create: Callable[[str], object], name: str) -> None:
        try:
            create(name)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise

    def _store(self, run: Any, stage: Path) -> None:
        fix = "Make it writable, for the server if that serves the artifacts, and else from this machine."
        with self._calling(f"cannot write to its artifact store, {run.artifact_uri}", fix):
            self._client.log_artifacts(run.run_id, str(stage), FOLDER)

    def _claim(self, name: str, run: Any, latest: int) -> int:
        """A model that was deleted and made anew counts from 1 again, so the numbers up to `latest` are used up."""
        while True:
            made = self._client.create_model_version(name, f"{run.artifact_uri}/{FOLDER}", run.run_id)
            if int(made.version) > latest:
                return int(made.version)
            self._client.delete_model_version(name, made.version)

    def _issued(self) -> set[tuple[str, int]]:
        """A version that another tool made under the same name is no gap, and none of ours."""
        known = self._marked(ISSUED) | self._search(f"tag.`{TAG}` LIKE '%'")
        missing = gaps(known)
        return known | missing.difference(*(self._search(f"name = {name!r}") for name in dict(missing)))

    def _search(self, condition: str) -> set[tuple[str, int]]:
        found, token = set(), None
        while True:
            page = self._client.search_model_versions(condition, page_token=token)
            found |= {(version.name, int(version.version)) for version in page}
            if not (token := page.token):
                return found

    def _marked(self, kind: str) -> set[tuple[str, int]]:
        tags = experiment.tags if (experiment := self._client.get_experiment_by_name(EXPERIMENT)) else {}
        marks = (value.rpartition(":") for key, value in tags.items() if key.startswith(kind))
        return {(name, int(number)) for name, _, number in marks if number.isdecimal()}

    def _mark(self, experiment: str, kind: str, name: str, version: int) -> None:
        key = hashlib.sha256(name.encode()).hexdigest()[:16]  # a key takes fewer characters than a name
        self._client.set_experiment_tag(experiment, f"{kind}{key}.{version}", f"{name}:{version}")

    @contextmanager
    def _calling(self, fault: str = "failed", fix: str = _REACH, absent: Damaged | None = None) -> Iterator[None]:
        try:
            yield
        except (self._mlflow.MlflowException, OSError) as error:
            if absent and getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
                raise absent from None
            raise self._refusal(f"{fault}: {first_line(error)}. {fix}") from None

    def _refusal(self, message: str) -> InputError:
        return InputError(re.sub(r"//[^/\s]*@", "//", f"MLflow at {self._uri} {message}"))  # without any password
