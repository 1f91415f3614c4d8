"""Released models: list them, fetch one, and audit them all."""

import copy
import json
import logging
import math
import os
import sys
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any, Unpack
from urllib.error import HTTPError

from onnxmpq.api.arguments import scratch_folder
from onnxmpq.commands.audit import audit as audit_one
from onnxmpq.data.dataset import Data, Dataset
from onnxmpq.data.streams import Stream, reservoir
from onnxmpq.errors import InputError
from onnxmpq.options import AuditOptions, PathLike, read
from onnxmpq.prepare.given import DEFAULT_SAMPLES
from onnxmpq.registry import Release, find, open_registry
from onnxmpq.registry.releases import Damaged
from onnxmpq.report import folder
from onnxmpq.report.document import Document

WEBHOOK_SECONDS = 20

log = logging.getLogger(__name__)


def list_releases(registry: PathLike) -> list[Release]:
    """Every version of every model, by name and then by version. One that cannot be read gets a warning instead."""
    store, found = open_registry(registry), []
    for name, version in store.versions():
        try:
            found.append(store.read(name, version))
        except Damaged as error:
            log.warning("%s", error)
    return found


def show_release(registry: PathLike, name: str) -> Release:
    """`name` is NAME:VERSION, or NAME for the latest."""
    store = open_registry(registry)
    return store.read(*find(store, name)[-1])


def get_release(registry: PathLike, name: str, out: PathLike) -> Path:
    """Copy a release's model and reports into `out`, once their hashes are checked. Returns the model's path."""
    store = open_registry(registry)
    release = store.read(*find(store, name)[-1])
    with store.files(release) as files:
        folder.check_folder(Path(out), {(files / name).resolve() for name in release.files})
        if changed := release.changed_files(files):
            raise Damaged(f"{release} is not as released: {', '.join(changed)} changed. Restore it, or release anew.")
        if added := release.added_files(files):
            log.warning("Added to %s since its release, and not copied: %s.", release, ", ".join(added))
        return folder.write_result(Path(out), {x: files / x for x in folder.RESULT_FILES if x in release.files})


def retire_release(registry: PathLike, name: str) -> list[str]:
    """Take NAME:VERSION, or every version of NAME, out of the list and the audits. No file is deleted."""
    store = open_registry(registry)
    for version in (versions := find(store, name)):
        store.retire(*version)
    return [f"{name}:{number}" for name, number in versions]


def audit(registry: PathLike, data: Data, **options: Unpack[AuditOptions]) -> Document:
    """Check the files and the quality of every release, or of those in `names`. `["status"]` is "ok" if all hold.

    If `data` or `labels` is a folder with an entry named after a model, that entry is the model's own. Unless all is
    well, the result is also posted to `webhook`.
    """
    asked = read(AuditOptions, options)
    max_drift, samples, webhook = asked.max_drift, asked.samples, asked.webhook
    if not 0 <= max_drift < math.inf:
        raise InputError(f"--max-drift {max_drift} is not a limit. Give points, such as 0.5.")
    if webhook and not webhook.startswith(("http://", "https://")):
        raise InputError("--webhook is not a web address. Give one that starts with https://.")
    store = open_registry(registry)
    if not (versions := sorted({x for name in asked.names for x in find(store, name)}) or store.versions()):
        raise InputError("The registry holds no releases, so there is nothing to audit. Check --registry.")
    if isinstance(data, Iterator):  # every release reads it again; labels need each item in its place
        stream = Stream(data, limit := samples or DEFAULT_SAMPLES)
        data = reservoir(stream, limit if asked.labels is None else sys.maxsize, 0, lambda _, item: copy.deepcopy(item))
    models = []
    for name, version in versions:
        dataset = Dataset(_own(data, name, data), _own(asked.labels, name, None), asked.preprocess, asked.tokenizer)
        with scratch_folder() as scratch:
            models.append(audit_one(store, name, version, dataset, max_drift, samples, scratch))
    statuses = {model["status"] for model in models}
    status = "alert" if statuses & {"changed", "drifted"} else "unchecked" if "unchecked" in statuses else "ok"
    found = Document("audit", {"status": status, "max_drift": max_drift, "models": models, "webhook": None})
    if webhook and status != "ok":
        found["webhook"] = _post(webhook, found)
    return found


def _own(given: Any, name: str, default: Any) -> Any:
    if not (isinstance(given, str | os.PathLike) and Path(given).is_dir()):
        return given
    return next((entry for entry in sorted(Path(given).iterdir()) if name in (entry.name, entry.stem)), default)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and drop the alert. Nor should findings go where the user did not say."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _post(url: str, found: Document) -> str:
    """How it went, without the address, which is often a secret. Chat services show the "text"."""
    lines = [f"{x['name']}:{x['version']} {x['status']}" for x in found["models"] if x["status"] != "ok"]
    body = json.dumps({"text": f"onnxmpq audit: {', '.join(lines)}", **found}).encode()
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=WEBHOOK_SECONDS):
            return "sent"
    except HTTPError as error:
        return f"failed: it answered {error.code}{', a redirect, which is not followed' * (error.code < 400)}"
    except (OSError, ValueError, HTTPException) as error:
        return f"failed: {getattr(error, 'reason', type(error).__name__)}"
