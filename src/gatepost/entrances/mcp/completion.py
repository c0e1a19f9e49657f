"""Suggestions for arguments, which show a caller nothing that the rule would keep from them."""

from typing import Any

from gatepost.core.action import qualified
from gatepost.core.gate import Gate
from gatepost.core.outcomes import Denied, Unknown
from gatepost.entrances.jsonrpc import INVALID_PARAMS, OWN_CODES, RpcError
from gatepost.entrances.mcp.line import Call, Json

MAX_VALUES = 100
MAX_CONSIDERED = 1000


async def complete(call: Call, prompts: Gate, resources: Gate) -> Json:
    ref, argument = _member(call.rpc.params, "ref"), _member(call.rpc.params, "argument")
    name, typed = argument.get("name"), argument.get("value")
    if not isinstance(name, str) or not isinstance(typed, str):
        raise RpcError(INVALID_PARAMS, "params.argument must hold a name and a value, as strings.")
    if ref.get("type") == "ref/prompt":
        gate, target = prompts, qualified("prompt", str(ref.get("name")))
    elif ref.get("type") == "ref/resource":
        named = [
            a.name for a in resources.catalogue.actions.values() if a.declared.uri == ref.get("uri")
        ]
        gate, target = resources, next(iter(named), "")
    else:
        raise RpcError(INVALID_PARAMS, 'params.ref.type must be "ref/prompt" or "ref/resource".')
    try:
        action, _ = await gate.approach(call.visit, target)
    except Unknown:
        raise RpcError(INVALID_PARAMS, "params.ref names nothing that is listed.") from None
    except Denied as denied:
        raise RpcError(OWN_CODES - 403, str(denied)) from None
    if name not in (known := [parameter.wire_name for parameter in action.signature.parameters]):
        raise RpcError(INVALID_PARAMS, f"params.argument.name must be one of {known}.")
    caller, others = call.visit.caller, _member(_member(call.rpc.params, "context"), "arguments")
    completer = action.completers.get(name)
    suggested = (
        (await completer.suggest(typed, caller, others))[:MAX_CONSIDERED] if completer else []
    )
    values = [v for v in suggested if await gate.would_allow(caller, action, others | {name: v})]
    return {"completion": {"values": values[:MAX_VALUES], "hasMore": len(values) > MAX_VALUES}}


def _member(holder: Json, name: str) -> dict[str, Any]:
    value = holder.get(name)
    return value if isinstance(value, dict) else {}
