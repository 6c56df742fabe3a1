"""`rikugan check`"""

from __future__ import annotations

import json

import typer

from rikugan.cli.common import AsJson, Device, DeviceMap, Dtype, Model, OffloadFolder, Revision, TrustRemoteCode, show


def check(
    model: Model,
    as_json: AsJson = False,
    device: Device = None,
    dtype: Dtype = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    device_map: DeviceMap = None,
    offload_folder: OffloadFolder = None,
) -> None:
    """Prove that every site of a model means what its name says. Exits with 1 if a test fails."""
    from rikugan.prober import load

    report = load(
        model,
        device=device,
        dtype=dtype,
        revision=revision,
        trust_remote_code=trust_remote_code,
        device_map=device_map,
        offload_folder=offload_folder,
    ).check()
    show(json.dumps(report.to_dict(), indent=1) if as_json else repr(report))
    if not report.ok:
        raise typer.Exit(1)
