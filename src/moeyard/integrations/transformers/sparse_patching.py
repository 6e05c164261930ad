"""Finds a model's sparse attention modules and indexers, and replaces their `forward`."""

from typing import Any

from moeyard.attention.indexer.arguments import MOST_K, WIDTH
from moeyard.checkpoints.families import Family
from moeyard.integrations.transformers.changes import why_changed
from moeyard.integrations.transformers.indexers import CompressedScorer, TokenIndexer
from moeyard.integrations.transformers.sparse_attention import CompressedAttention, IndexedAttention
from moeyard.runtime.checks import check_choice

INDEXERS = (None, "fp8")

Forwards = dict[Any, Any]  # by module; None gives it back that of its class


def sparse_forwards(model: Any, family: Family, kv_cache: str | None, indexer: str | None) -> Forwards:
    """It raises for a model that cannot be served, and changes nothing."""
    check_choice("indexer", indexer, INDEXERS)
    forwards: Forwards = {}
    for name, module in model.named_modules() if family.sparse_attention else ():
        if name.endswith(".indexer"):
            forwards |= _indexer_forwards(name, module, indexer)
        # A vision tower's attention has the same name.
        elif name.endswith(".self_attn") and (hasattr(module, "indexer") or hasattr(module, "compressor")):
            if not isinstance(vars(module).get("forward"), IndexedAttention | CompressedAttention | None):
                raise ValueError(f"another library has replaced the forward of {name}, as device_map does")
            is_indexed = family.sparse_attention == "indexed"
            forwards[module] = (
                IndexedAttention(module, kv_cache) if is_indexed else CompressedAttention(module)
            )
    return forwards


def replace_forwards(forwards: Forwards) -> None:
    for module, forward in forwards.items():
        if forward is None:
            del module.forward
        else:
            module.forward = forward


def _indexer_forwards(name: str, module: Any, indexer: str | None) -> Forwards:
    part, kind = (module.scorer, CompressedScorer) if hasattr(module, "scorer") else (module, TokenIndexer)
    is_ours = isinstance(vars(part).get("forward"), kind)
    if indexer is None:
        return {part: None} if is_ours else {}
    if module.head_dim > WIDTH or module.index_topk > MOST_K:
        raise ValueError(
            f"{name} has keys of {module.head_dim} values and chooses {module.index_topk}; "
            f"expected at most {WIDTH} and {MOST_K}, or indexer=None"
        )
    if not is_ours and (reason := why_changed(part, "transformers")):
        raise ValueError(f"{name} {reason}; indexer=None leaves it as it is")
    return {part: kind(part)}
