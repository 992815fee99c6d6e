"""Lists PyTorch's restrictions on writes, each known by a phrase of the error that it raises."""

from __future__ import annotations

from dataclasses import dataclass

from inplace_magic.report import FindingKind

MODIFIED = "has been modified by an inplace operation"
FREED = "Trying to backward through the graph a second time"
# PyTorch's message begins like this, for each way in which a backward pass fails.
OPENINGS = {
    "modified": f"one of the variables needed for gradient computation {MODIFIED}",
    "freed": FREED,
}
BASE_MODIFIED = "its base or another view of its base has been modified inplace"
SAVES = "keeps it, to compute a gradient later"


@dataclass(frozen=True)
class Restriction:
    """PyTorch forbids a sort of write, and `phrases` tell its error apart from others.

    The remaining fields word the finding. They are empty where the finding is worked out from the
    tensor that was written.
    """

    kind: FindingKind
    phrases: tuple[str, ...]
    deed: str = ""  # completes "line 5 ...", with {name} for the tensor
    cause: str = ""
    advice: str = ""
    origin: str = ""  # the label for an earlier line that had a part in it

    @property
    def needs_target(self) -> bool:
        return not self.deed


# PyTorch raises nothing for these two.
SHARED_GRADIENT = Restriction(
    "silent-write",
    (),
    "writes to {name} during backward, and another part of the graph still needs that gradient",
    "The gradient is wrong, and PyTorch will not raise: a sum hands the very same gradient tensor "
    "to both of its operands.",
    "Return a new tensor from the hook or `backward`, as in `grad * 2`, or `.clone()` it first.",
    "its operands share one gradient",
)
STALE_CAST = Restriction(
    "silent-write",
    (),
    "changes {name} inside `autocast`, which goes on using its cast of the old values",
    "The loss and its gradient are those of the old weights, and PyTorch will not raise: "
    "`autocast` casts each weight once, and keeps the cast until its outermost block ends.",
    "Put only the forward pass and the loss inside `autocast`, or pass `cache_enabled=False`.",
    "casts it, once",
)

MODIFIED_IN_COMPILED = Restriction(
    "saved-modified",
    (MODIFIED,),
    "overwrites {name}, which backward still needs",
    "`torch.compile` works out the backward pass while it compiles, and met the fault there.",
    "Compute a new tensor instead. For a rewrite, run the check once without `torch.compile`.",
    SAVES,
)
NEGATIVE_SLOPE = Restriction(
    "unsupported-write",
    ("backward calculation is triggered with a negative slope",),
    "applies an activation with a negative slope in place",
    "In place, only the result is kept, and with a negative slope its sign no longer tells which "
    "side of zero the input was on.",
    "Drop `inplace=True`, or use the function without the trailing underscore.",
)
MEMORY_SWAPPED = Restriction(
    "unsupported-write",
    ("derivative for set_ is not implemented",),
    "gives {name} other memory with `set_`",
    "`set_` has no derivative, so no gradient can pass it.",
    "Use `copy_`, or bind the name to the other tensor.",
)
SAVED_DETACHED = Restriction(
    "in-place-detach",
    ("saved tensor that has been detached in-place",),
    "detaches a tensor in place, which backward still needs",
    "`detach_()` cuts the very tensor that an operation kept for backward out of the graph.",
    "Write `x = x.detach()`, which leaves the kept tensor alone.",
    SAVES,
)
LEAF_MOVED = Restriction(
    "leaf-moved",
    ("leaf variable has been moved into the graph interior",),
    "writes to {name}, which the graph had used as a leaf",
    "A leaf is a tensor that collects a gradient in `.grad`, as a parameter does. The write made "
    "it the result of an operation instead.",
    "Compute a new tensor, as in `x = x + y`, or make the change under `torch.no_grad()`.",
)
PACK_HOOK = Restriction(
    "hook-write",
    ("pack hook is modifying its input in place",),
    "writes to {name} inside a pack hook",
    "A pack hook receives the very tensor that the forward pass goes on to use.",
    "Let the hook work on a copy: use an out-of-place operation, or `.clone()` first.",
)
CACHE_MODIFIED = Restriction(
    "cache-modified",
    ("cached during selective activation checkpoint has been mutated",),
    "writes to {name}, which selective checkpointing had cached",
    "The policy keeps that result for the recomputation, and keeps no copy of it.",
    "Compute a new tensor instead, or let the policy recompute that operation.",
    "computes the cached result",
)
INFERENCE_USED = Restriction(
    "inference-saved",
    ("Inference tensors cannot be saved for backward", "requires_grad=True on inference tensor"),
    "needs {name} for a gradient, but it was made under `inference_mode`",
    "PyTorch does not notice writes to such a tensor, so it refuses to keep it for backward.",
    "Use a `.clone()` of it here, or make it under `torch.no_grad()` instead. If it is a cache, "
    "build it again for training.",
    "made under `inference_mode`",
)
# PyTorch can raise the second of these for the first, since a batch is one more dimension.
UNBATCHED_TARGET = Restriction(
    "transform-write",
    ("is not possible because there exists a Tensor `other`", "inplace randomness"),
    "writes values for a whole batch into {name}, which `vmap` has not batched",
    "Under `vmap`, a tensor that does not come from the input has room for one sample only.",
    "Make it from the input, as in `x.new_zeros(...)`, or `torch.stack` the parts.",
)
OTHER_SHAPE = Restriction(
    "resize-write",
    ("doesn't match the broadcast shape",),
    "writes a result of another shape to {name}",
    "An in-place operation keeps the shape of its target, so only the other side broadcasts.",
    "Check both shapes. If they are right, compute a new tensor, as in `x = x + y`.",
)

RESTRICTIONS = (
    Restriction("leaf-write", ("leaf Variable that requires grad is being used in an in-place",)),
    Restriction("view-write", ("is being modified inplace", BASE_MODIFIED)),
    Restriction(
        "overlap-write", ("refers to a single memory location", "refer to a single memory location")
    ),
    Restriction(
        "out-argument",
        ("functions with out=... arguments don't support automatic differentiation",),
    ),
    Restriction("inference-write", ("Inplace update to inference tensor outside InferenceMode",)),
    NEGATIVE_SLOPE,
    MEMORY_SWAPPED,
    SAVED_DETACHED,
    LEAF_MOVED,
    PACK_HOOK,
    CACHE_MODIFIED,
    INFERENCE_USED,
    Restriction(
        "function-write",
        ("leaf Variable that requires grad has been used in an in-place",),
        "hands a leaf that requires grad to a custom Function that writes to it",
        "`ctx.mark_dirty` makes the input a result of the Function, which a leaf cannot be.",
        "Pass a `.clone()`, or let the Function return a new tensor.",
    ),
    Restriction(
        "function-write",
        ("marked as dirty during the forward method were not returned",),
        "runs a custom Function that does not return what it marked dirty",
        "Autograd records the write by making that tensor an output of the Function.",
        "Return every tensor that is given to `ctx.mark_dirty`.",
    ),
    Restriction(
        "function-write",
        ("mark_dirty can only accept variables", "received a tensor that was not an input"),
        "runs a custom Function that marks something other than an input tensor dirty",
        "`ctx.mark_dirty` tells autograd which of the inputs were written in place.",
        "Give it only those inputs.",
    ),
    Restriction(
        "function-write",
        ("your Function cannot return more than one", "modify views in-place must return a single"),
        "runs a custom Function that writes to a view and returns several tensors",
        "Autograd can record a write through a view only for an operation with one result.",
        "Pass a `.clone()` of the view, or return only the written tensor.",
    ),
    Restriction(
        "function-write",
        ("An inplace custom Function is not",),
        "runs a custom Function whose `jvp` does not repeat the write",
        "When `forward` writes to an input, its tangent has to change in the same way.",
        "In `jvp`, write to that input's tangent in place, and return it.",
    ),
    Restriction(
        "in-place-detach",
        ("Can't detach views in-place",),
        "calls `detach_()` on {name}, which is a view",
        "A view shares the memory and the history of another tensor, so it cannot be detached "
        "on its own.",
        "Write `x = x.detach()`.",
    ),
    Restriction(
        "in-place-detach",
        ("you can only change requires_grad flags of leaf variables",),
        "changes `requires_grad` of {name}, which was computed from other tensors",
        "The result of an operation requires grad because its inputs do.",
        "Write `x = x.detach()`, and then set the flag if it is to be a new leaf.",
    ),
    UNBATCHED_TARGET,
    Restriction(
        "transform-write",
        ("Batch norm got a batched tensor as input",),
        "runs batch norm in training mode under `vmap`",
        "Every sample would update the same running statistics in place.",
        "Call `.eval()`, use `torch.func.replace_all_batch_norm_modules_`, or use `nn.GroupNorm`.",
    ),
    Restriction(
        "transform-write",
        ("that would mutate a captured Tensor", "mutating a non-functional tensor"),
        "writes to {name} from inside a `torch.func` transform",
        "A transformed function may write only to its arguments and to tensors that it makes. "
        "Batch norm in training mode breaks this when it updates its statistics.",
        "Pass the tensor as an argument, or compute a new one. For batch norm, call `.eval()`, use "
        "`torch.func.replace_all_batch_norm_modules_`, or use `nn.GroupNorm`.",
    ),
    Restriction(
        "transform-write",
        ("mutating directly with `.data`", "accessing `data` under vmap"),
        "uses `.data` inside a `torch.func` transform",
        "`.data` would reach around the transform, which then could not follow the change.",
        "Compute a new tensor, with `.detach()` if no gradient is to flow.",
    ),
    Restriction(
        "transform-write",
        ("attempting to call Tensor.requires_grad_()",),
        "calls `requires_grad_()` inside a `torch.func` transform",
        "The transform decides what is differentiated.",
        "Remove the call, and take inner derivatives with `torch.func.grad` or `jacrev`.",
    ),
    Restriction(
        "transform-write",
        ("the fallback path doesn't work on out= or view ops", "not supported for in-place ops on"),
        "uses a form of an operation that `vmap` cannot batch",
        "`vmap` has no rule for `out=`, nor for some views and in-place operations.",
        "Use the form that returns a new tensor.",
    ),
    Restriction(
        "resize-write",
        ("cannot resize variables that",),
        "resizes {name}, which has a gradient to track",
        "Resizing drops elements or adds unset ones, so it has no derivative.",
        "Use `reshape` for a new shape, a slice to shrink, or `torch.cat` or `F.pad` to grow.",
    ),
    Restriction(
        "resize-write",
        ("Trying to resize storage that is not resizable",),
        "needs more room in {name}, whose memory cannot grow",
        "The memory is shared with NumPy, a file or another process.",
        "Make a new tensor of the right size, or resize a `.clone()`.",
    ),
    OTHER_SHAPE,
    Restriction(
        "cast-write",
        ("can't be cast to the desired out", "Expected out tensor to have dtype"),
        "writes a result of another type to {name}",
        "An in-place operation keeps the type of its target, and will not drop fractions to do so.",
        "Convert one side first, with `.float()` or `.to(x.dtype)`, or compute a new tensor. In a "
        "loop over a `state_dict`, skip integer buffers such as `num_batches_tracked`.",
    ),
    Restriction(
        "cast-write",
        ("Index put requires the source and destination dtypes match",),
        "assigns values of another type to a part of {name}",
        "Assignment through a mask or an index tensor does not convert types.",
        "Convert the values first, with `.to(x.dtype)`.",
    ),
    Restriction(
        "cast-write",
        ("`variable` and `tensor` have incompatible tensor type", "data set to a tensor that req"),
        "assigns another sort of tensor to the `.data` of {name}",
        "`.data =` keeps the tensor itself, so its layout and its ability to have a gradient stay.",
        "Make a new tensor or `nn.Parameter`, and assign that.",
    ),
    Restriction(
        "cast-write",
        ("In-place abs is not supported for complex",),
        "takes the magnitude of {name} in place",
        "The result is real, and the target is complex.",
        "Write `x = x.abs()`.",
    ),
    Restriction(
        "unsupported-write",
        ("_() on Variable that requires grad",),
        "applies a Python function to the elements of {name}, which requires grad",
        "Autograd cannot differentiate `apply_` or `map_`.",
        "Write the function with tensor operations, or use it on a `.detach().clone()`.",
    ),
    Restriction(
        "unsupported-write",
        (
            "is not allowed on a Tensor created from .data or .detach()",
            "in-place transposition is not supported",
            "in-place mkldnn operations are not supported",
            "expected coalesced tensor for inplace operation",
            "inplace=True is not supported for quantized",
            "Cannot inplace into non-meta tensor",
            "cannot mutate tensors with frozen storage",
        ),
        "writes in place to {name}, in a way that this sort of tensor does not allow",
        "Sparse, quantized, MKL-DNN, meta and detached tensors lack some in-place operations.",
        "Use the form that returns a new tensor.",
    ),
)


def broken_restriction(message: str) -> Restriction | None:
    for restriction in RESTRICTIONS:
        if any(phrase in message for phrase in restriction.phrases):
            return restriction
    return None


def refused_kind(message: str) -> FindingKind | None:
    """Return the kind of an error that PyTorch raised in place of making a write."""
    restriction = broken_restriction(message)
    return restriction.kind if restriction and restriction.needs_target else None
