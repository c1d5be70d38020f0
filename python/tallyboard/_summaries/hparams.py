"""Hyperparameters, with the metrics that they led to."""

import math
import numbers
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tallyboard._errors import Subject, converting, refused
from tallyboard._input import arrays
from tallyboard._summaries.call import Call, plugin_metadata, summary_event

# For each plain type: the dashboard's name for it, and its field in a protobuf Value.
_KINDS = {
    bool: ("DATA_TYPE_BOOL", "bool_value"),
    float: ("DATA_TYPE_FLOAT64", "number_value"),
    str: ("DATA_TYPE_STRING", "string_value"),
}


def plain(value: Any) -> bool | float | str:
    """A hyperparameter as the dashboard stores it: a bool, a float, or else text."""
    if isinstance(value, str):
        return str.__str__(value)
    if _is_one_number(value):
        value = arrays.to_numpy(value).item()
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        return arrays.to_float(value)
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else arrays.to_text(value)


def plain_without_bool(value: Any) -> float | str:
    """`plain`, with truth values as 0 and 1, which is how torch stores them."""
    result = plain(value)
    return float(result) if isinstance(result, bool) else result


def records(
    call: Subject,
    hparams: Any,
    metrics: Any,
    domains: Any,
    to_plain: Callable[[Any], bool | float | str],
) -> list[Any]:
    """Three summary values: the experiment record, the start of a session, and its end."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    _check_domains(hparams, domains)
    columns, start = [], HParamsPluginData(session_start_info={})
    for name, given in hparams.items():
        if given is None:
            continue
        with call.part(name):
            value = to_plain(given)
            # The column of an inf stays numeric, since other runs have numbers in it.
            (kind, _), (_, field) = _KINDS[type(value)], _KINDS[type(shown := _shown(value))]
            with converting:
                setattr(start.session_start_info.hparams[name], field, shown)
            columns.append(_column(name, kind, domains.get(name), to_plain))
    metric_infos = [{"name": {"tag": tag}} for tag in metrics]
    with converting:
        experiment = HParamsPluginData(
            experiment={"hparam_infos": columns, "metric_infos": metric_infos}
        )
    contents = {
        "experiment": experiment,
        "session_start_info": start,
        "session_end_info": HParamsPluginData(session_end_info={"status": "STATUS_SUCCESS"}),
    }
    return [
        {"tag": f"_hparams_/{name}", "metadata": plugin_metadata("hparams", data)}
        for name, data in contents.items()
    ]


def warn_of_none(call: Subject, hparams: Mapping[Any, Any]) -> None:
    """Says which hyperparameters `records` has left out, as the originals do."""
    if names := [repr(name) for name, value in hparams.items() if value is None]:
        listed = ", ".join(names)
        call.warn(
            f"None: {listed}",
            f"hyperparameters that are None were left out, {len(names)} of {len(hparams)}: "
            f"{listed}; to log them, pass the text 'None'",
        )


def check_mappings(hparams: object, metrics: object) -> None:
    """Refuses anything but two mappings."""
    if not (isinstance(hparams, Mapping) and isinstance(metrics, Mapping)):
        kinds = f"{type(hparams).__name__} and {type(metrics).__name__}"
        raise refused(TypeError(f"hparam_dict and metric_dict must be mappings, not {kinds}"))


def write(
    call: Call, name: Any, values: list[Any], values_step: int, metrics: Iterable[tuple[Any, Any]]
) -> None:
    """Logs `records` and the metrics in the sub-run `name`, by default named after the time."""
    events = [summary_event([value], values_step, call.time) for value in values]
    points = []
    for tag, value in metrics:
        with call.part(tag):
            points.append((call.log.native.check_tag(tag), arrays.to_float(value)))
    with converting:
        name = name or str(time.time())
    with call.run.visiting(name) as log, log.batch():
        for event in events:
            log.add_message(event)
        for tag, number in points:
            log.ready().scalar(tag, number, call.step, call.time)


def _shown(value: bool | float | str) -> bool | float | str:
    """TensorBoard leaves the cell of inf or NaN blank, so they are stored as text."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _is_one_number(value: Any) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and hasattr(value, "dtype") and math.prod(shape) == 1


def _check_domains(hparams: dict[Any, Any], domains: Any) -> None:
    if not isinstance(domains, Mapping):
        raise refused(
            TypeError(f"hparam_domain_discrete must be a dict, not {type(domains).__name__}")
        )
    for name, domain in domains.items():
        if name not in hparams or not isinstance(domain, list):
            raise refused(
                TypeError(f"{name!r}: a domain is a list, for one of the hyperparameters")
            )
        kind = type(hparams[name])
        # A numpy scalar may have a domain of Python's own numbers.
        kinds = (kind, type(hparams[name].item())) if issubclass(kind, np.generic) else kind
        if not all(isinstance(item, kinds) for item in domain):
            raise refused(
                TypeError(f"{name!r}: the domain must hold only values of type {kind.__name__}")
            )


def _column(name: str, kind: str, domain: Any, to_plain: Callable[[Any], Any]) -> Any:
    from tensorboard.plugins.hparams.api_pb2 import HParamInfo

    column = HParamInfo(name=name, type=kind)
    if domain is not None:
        column.domain_discrete.SetInParent()
        column.domain_discrete.extend([_shown(to_plain(item)) for item in domain])
    return column
