"""What a CUDA graph would hold of a step, found on the CPU."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from moeyard.runtime.program import Program
from moeyard.runtime.trees import tensors_in

_READS_ON_THE_HOST = ("tolist", "numpy", "cpu", "item", "__bool__", "__int__", "__index__", "__float__")
_FACTORIES = ("arange", "zeros", "ones", "full", "empty", "eye")
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recording(TorchDispatchMode):
    """`launches` has each call's sizes and numbers, and the address of each tensor from before the step.

    `syncs` has the calls that would wait for a GPU, or copy from the host. An op of ours is one call, since
    only its `torch` backend reads on the host.
    """

    def __init__(self):
        super().__init__()
        self.launches, self.syncs, self._own, self._alive, self._in_op = [], [], set(), [], False

    @contextlib.contextmanager
    def started(self):
        run = Program.run

        def run_as_one(program, tensors, *rest):
            if self._in_op:
                return run(program, tensors, *rest)
            self._in_op, arguments = True, list(tensors)
            with _disable_current_modes():
                result = run(program, tensors, *rest)
                self._note(f"program {id(program)}", arguments, tensors_in(result))  # one for each signature
            self._in_op = False
            return result

        with (
            mock.patch.object(Program, "run", run_as_one),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),  # transformers asks
            _HostReads(self),
            self,
        ):
            yield self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name.startswith(("index_put", "_index_put")) or name == "index":
            waits = any(each is not None and each.dtype == torch.bool for each in args[1])
            waits |= name != "index" and hasattr(args[2], "is_from_the_host")
        elif name == "lift_fresh":
            waits = result.dim() > 0  # a number that is assigned to a slice becomes a fill
            result.is_from_the_host = True
            self._own.add(result.untyped_storage().data_ptr())
        else:
            waits = bool(_DEPENDS_ON_DATA & set(func.tags))
        if waits:
            self.syncs.append(str(func))
        self._note(str(func), tree_leaves((args, kwargs)), tree_leaves(result))
        return result

    def _note(self, name, arguments, results):
        self.launches.append((name, *map(self._described, arguments)))
        given = {each.untyped_storage().data_ptr() for each in arguments if isinstance(each, torch.Tensor)}
        made = [each for each in results if isinstance(each, torch.Tensor)]
        self._own |= {each.untyped_storage().data_ptr() for each in made} - given
        self._alive += made  # so that no address comes twice

    def _described(self, value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        is_own = value.untyped_storage().data_ptr() in self._own
        return value.shape, value.stride(), value.storage_offset() if is_own else value.data_ptr()


class _HostReads(TorchFunctionMode):
    def __init__(self, recording):
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        copies = name in ("tensor", "new_tensor", "as_tensor") and not isinstance(args[-1], torch.Tensor)
        copies |= name in _FACTORIES and (kwargs or {}).get("device") is None
        if (name in _READS_ON_THE_HOST or copies) and not self.recording._in_op:
            self.recording.syncs.append(name)
        return func(*args, **kwargs or {})
