"""Compares this rank with others through the process group's key-value store.

Each rank leaves its checksums there and reads those that are there already. No rank waits for
another, and no collective is started, so a rank without a Monitor is simply never compared.
"""

import json
import os
import sys
import zlib
from collections import Counter
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tallyboard._input import tensors
from tallyboard.training._checks.mistakes.facts import Comparison, Later
from tallyboard.training._probes.inspection import instances, values
from tallyboard.training._probes.inspection.contents import Contents
from tallyboard.training._probes.inspection.observations import Observations

_VERSION = 1
# Ranks that nothing keeps in step may be far apart, so the first records stay too.
_FIRST_RECORDS, _LAST_RECORDS = 6, 3
_MOST_PEERS = 7
_monitors = Counter[str]()


class Peers:
    """The ranks that hold copies of this rank's parameters, or train on other data."""

    def __init__(self, root: nn.Module, contents: Contents) -> None:
        self._rank = dist.get_rank()
        parameters = {n: p for n, p in contents.structure.parameters().items() if p.requires_grad}
        # For each peer, the parameters of which it has a copy.
        self._copies: dict[int, list[str]] = {}
        self._data_parallel: set[int] = set()
        self._group = dist.group.WORLD
        if any(map(tensors.is_dtensor, parameters.values())):
            self._find_in_meshes(parameters, contents)
        else:
            self._find_in_wrappers(parameters, _wrappers(root, contents))
        self._store = dist.distributed_c10d._get_default_store()
        # Other Monitors, of other models or of earlier runs, must have other keys.
        model = zlib.crc32(repr([(n, tuple(p.shape)) for n, p in parameters.items()]).encode())
        key = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{model}/{self._collectives()}"
        _monitors[key] += 1
        self._prefix = f"tallyboard/{_VERSION}/{key}/{_monitors[key]}"
        self._records: dict[str, tuple[int | None, dict[str, float]]] = {}
        self._compared: set[tuple[int, str]] = set()

    @property
    def exist(self) -> bool:
        """Whether there is a rank to compare with."""
        return bool(self._copies or self._data_parallel)

    def checksums(self, seen: Observations, parameters: dict[str, Tensor]) -> dict[str, Later]:
        """Starts on the checksums of the replicated parameters."""
        names = {name for names in self._copies.values() for name in names} & parameters.keys()
        found = {name: values.weight_checksum(seen, parameters[name]) for name in names}
        return {name: checksum for name, checksum in found.items() if checksum is not None}

    def moment(self, step: int) -> str:
        """What only ranks at the same point have in common. They may number steps differently."""
        return f"{step}/{self._collectives()}"

    def publish(self, moment: str, inputs: list[Later], weights: dict[str, Later]) -> None:
        """Leaves a record for the other ranks, unless the moment has one."""
        if moment in self._records:
            return
        joint = zlib.crc32(repr([each() for each in inputs]).encode()) if inputs else None
        self._records[moment] = joint, {name: checksum() for name, checksum in weights.items()}
        for old in [*self._records][_FIRST_RECORDS:-_LAST_RECORDS]:
            del self._records[old]
        with suppress(RuntimeError):  # The rank that held the store has ended.
            self._store.set(f"{self._prefix}/{self._rank}", json.dumps(self._records))

    def compare(self) -> list[Comparison]:
        """The moments that a peer has left a record of by now, and that are new."""
        found = []
        for peer in sorted(self._copies.keys() | self._data_parallel):
            for moment, (their_inputs, theirs) in self._records_of(peer).items():
                if moment not in self._records or (peer, moment) in self._compared:
                    continue
                self._compared.add((peer, moment))
                our_inputs, ours = self._records[moment]
                names = [
                    name for name in self._copies.get(peer, ()) if name in ours and name in theirs
                ]
                differing = [name for name in names if ours[name] != theirs[name]]
                inputs = None
                if peer in self._data_parallel and None not in (our_inputs, their_inputs):
                    inputs = our_inputs or 0, their_inputs
                step, ranks = int(moment.partition("/")[0]), (self._rank, peer)
                found.append(Comparison(step, ranks, len(names), differing, inputs))
        self._compared = {each for each in self._compared if each[1] in self._records}
        return found

    def _records_of(self, peer: int) -> Any:
        key = f"{self._prefix}/{peer}"
        with suppress(RuntimeError):
            if self._store.check([key]):  # `get` alone would wait for the key.
                return json.loads(self._store.get(key))
        return {}

    def _collectives(self) -> int:
        with suppress(RuntimeError, AttributeError):  # Not every backend counts them.
            return int(self._group._get_sequence_number_for_group())  # type: ignore[union-attr]
        return 0

    def _chosen(self, ranks: list[int]) -> list[int]:
        """The first rank, which writes the log, looks at a few others, and all look at it."""
        if self._rank != ranks[0]:
            return ranks[:1]
        return ranks[:0:-1][:: -((len(ranks) - 1) // -_MOST_PEERS) or 1]

    def _find_in_wrappers(self, parameters: dict[str, Tensor], wrappers: list[Any]) -> None:
        for wrapper in wrappers:
            self._group = wrapper.process_group
            peers = self._chosen(dist.get_process_group_ranks(wrapper.process_group))
            self._data_parallel.update(peers)
            if any("localSGD" in getattr(hook, "__name__", "") for hook, _ in wrapper._comm_hooks):
                continue  # Its replicas are meant to differ between averagings.
            ignored = wrapper.parameters_to_ignore
            synced = {id(p) for n, p in wrapper.module.named_parameters() if n not in ignored}
            for peer in peers:
                names = (name for name, p in parameters.items() if id(p) in synced)
                self._copies.setdefault(peer, []).extend(names)

    def _find_in_meshes(self, parameters: dict[str, Any], contents: Contents) -> None:
        sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        has_fsdp = any(isinstance(module, sharded) for _, module in contents.modules)
        peers: dict[tuple[int, int], list[int]] = {}
        for name, parameter in parameters.items():
            for axis, placement in enumerate(getattr(parameter, "placements", ())):
                if (key := (id(mesh := parameter.device_mesh), axis)) not in peers:
                    peers[key] = self._chosen(dist.get_process_group_ranks(mesh.get_group(axis)))
                for peer in peers[key] if placement.is_replicate() else ():
                    self._copies.setdefault(peer, []).append(name)
        # fully_shard puts its own axis first. Without it, the ranks are tensor-parallel.
        if has_fsdp:
            meshes = (p.device_mesh for p in parameters.values() if tensors.is_dtensor(p))
            self._data_parallel.update(peers[id(max(meshes, key=lambda each: each.ndim)), 0])


def _wrappers(root: nn.Module, contents: Contents) -> list[Any]:
    """The DDP wrappers in the model or around it. A model does not know of one around it."""
    if inside := [m for _, m in contents.modules if isinstance(m, DistributedDataParallel)]:
        return inside
    own = {id(parameter) for parameter in root.parameters()}
    return [
        each
        for each in instances.of(DistributedDataParallel)
        if hasattr(each, "_comm_hooks") and not own.isdisjoint(map(id, each.parameters()))
    ]
