"""Works out which gradients a backward call must compute, and edits the call's arguments."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import nn
from torch.optim import Optimizer

from inplace_magic.analysis import values
from inplace_magic.analysis.calls import is_backward, is_grad
from inplace_magic.analysis.frames import Callee, Frame
from inplace_magic.analysis.gradients import Reader, readers
from inplace_magic.analysis.paths import stable_paths
from inplace_magic.analysis.program import body_of
from inplace_magic.analysis.values import Value
from inplace_magic.model.objects import OPAQUE, TensorObject, nodes_below
from inplace_magic.model.timeline import Backward, Site
from inplace_magic.rewrite import edits
from inplace_magic.rewrite.case import Case
from inplace_magic.rewrite.declined import Declined
from inplace_magic.rewrite.edits import Edit
from inplace_magic.source import expressions
from inplace_magic.source.names import Body, names_bound, names_read, own_nodes
from inplace_magic.words import listed_code

SAME_UPDATES = "Each update uses the same gradients as written."
GRADIENTS_UNUSED = "no step was found that uses the gradients from this line"
_NOT_DIRECT = "this line does not seem to call `backward()` directly"
_BY_POSITION = "this line passes several of its arguments by position"
_MOST_PARTS = 4  # of a list of modules and tensors that is still easy to read


@dataclass(frozen=True)
class Demand:
    """A demand holds the leaves whose gradient from one backward call may be read.

    Every other gradient of that call is cleared first or never read. So the call can be told to
    compute only these, and each step still does what it did.
    """

    call: ast.Call
    frame: Frame
    leaves: frozenset[int]
    may_change: bool  # the code freezes and thaws parameters
    optimizer: ast.expr | None = None  # set if the optimizer may be another one each time


def demand_of(case: Case, backward: Backward, edited: Body | None = None) -> Demand:
    """Return the demand on a backward call, for all the callers that an edit would touch.

    One helper may run backward for several losses. An edit to the function `edited`, further up
    the stack, touches only those that come down the same calls from there.
    """
    site = backward.visit.site
    if not isinstance(site.node, ast.Call):
        raise Declined(_NOT_DIRECT, at=site)
    via: list[ast.AST] = []
    level, outermost = site, (edited or body_of(site), case.program.entries[-1].body)
    while body_of(level) not in outermost and level.caller and level.caller.node:
        via.append(level.caller.node)
        level = level.caller
    return demand_at(case, site.node, case.frame(site), backward.leaves, frozenset(via))


def own_demand(case: Case, backward: Backward) -> frozenset[int]:
    """Return the leaves whose gradient from this very loss may be read."""
    return demand_of(case, backward, case.program.entries[-1].body).leaves


def demand_at(
    case: Case,
    call: ast.Call,
    frame: Frame,
    reached: frozenset[int],
    via: frozenset[ast.AST] = frozenset(),
) -> Demand:
    """Return the demand on a call that need not have run, and that reaches the given leaves."""
    callees = frame.callees(call)
    if any(map(is_grad, callees)):
        raise Declined("this line calls `autograd.grad`, and not `backward()`", at=call)
    if not all(map(is_backward, callees)):
        raise Declined(_NOT_DIRECT, at=call)
    program = case.program
    if any("Checkpoint" in node.name for node in nodes_below(program.surroundings.roots)):
        raise Declined(
            "a reentrant `checkpoint` hides its part of the graph, and forbids `inputs=`"
        )
    # A branch that has not run yet may lead to more of what a step updates.
    needed, cleared = _seen_in_run(case, call, via)
    reachable = reached | needed | program.used_by_other_branches
    all_readers = [
        replace(reader, memories=reader.memories - cleared) if _has_run(case, reader) else reader
        for reader in readers(program, call, program.leaves | reached, via)
    ]
    found = [reader for reader in all_readers if reader.memories & reachable]
    if optimizer := _varying_optimizer(call, frame, found):
        leaves = values.parameters(frame.current(optimizer) or OPAQUE)
    else:
        leaves = needed.union(*(reader.memories for reader in found))
    return Demand(call, frame, leaves, program.freezes, optimizer)


def _seen_in_run(
    case: Case, call: ast.Call, via: frozenset[ast.AST]
) -> tuple[frozenset[int], frozenset[int]]:
    """Return the leaves whose gradient from `call` the run needed, and those it only cleared."""
    outcomes = [
        (leaf.memory, outcome, site.count > 1)  # the first iteration may be unlike the rest
        for site, found in case.trace.flow.outcomes.items()
        if site.node is call and via.issubset(_calls_above(site))
        for leaf, outcome in found.items()
    ]
    needed = frozenset(memory for memory, outcome, _ in outcomes if outcome.is_needed)
    cleared = {memory for memory, outcome, is_usual in outcomes if is_usual and outcome.cleared_by}
    return needed, frozenset(cleared - needed)


def _calls_above(site: Site) -> list[ast.AST | None]:
    return [site.caller.node, *_calls_above(site.caller)] if site.caller else []


def _has_run(case: Case, reader: Reader) -> bool:
    """What ran is judged by what it did. Only code that has not run is judged by reading it."""
    return case.program.has_run(reader.node, reader.frame)


def _reads_no_more(reader: Reader, steps: list[Reader]) -> bool:
    """Tell whether a reader, such as clipping, reads only what a step beside it reads too."""
    return any(step.frame is reader.frame and reader.memories <= step.memories for step in steps)


def _varying_optimizer(call: ast.Call, frame: Frame, found: list[Reader]) -> ast.expr | None:
    """Return `opts[i]` in `opts[i].zero_grad(); loss.backward(); opts[i].step()`."""
    statement = frame.document.statement_of(call)
    block = frame.document.block_of(statement)
    index = block.index(statement)
    before, after = own_nodes(*block[:index]), own_nodes(*block[index + 1 :])
    steps = [reader for reader in found if expressions.called_name(reader.node) == "step"]
    if not all(_reads_no_more(reader, steps) for reader in found):
        return None
    match list({reader.node for reader in steps}):
        case [ast.Call(ast.Attribute(optimizer, "step")) as step] if step in after:
            options = frame.resolve(optimizer)
            varies = len(options) > 1 and all(values.is_a(each, Optimizer) for each in options)
            is_cleared = any(_is_zero_grad_of(optimizer, node) for node in before)
            is_rebound = names_read(optimizer) & names_bound(*block)
            if varies and is_cleared and not is_rebound:
                return optimizer
    return None


def _is_zero_grad_of(optimizer: ast.expr, node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(owner, "zero_grad")):
            return ast.dump(owner) == ast.dump(optimizer)
    return False


def never_stepped(case: Case, dropped: frozenset[int]) -> tuple[str, ...]:
    """Name the dropped leaves that an optimizer holds, but that the checked code never steps."""
    stepped = {location.key for location in case.program.everything.steps} | case.trace.stepped
    return case.named(dropped & (case.program.held - stepped))


def in_words(case: Case, leaves: Iterable[int]) -> str:
    """Name some leaves for use in a sentence."""
    return listed_code(case.named(leaves), 2)


def passing_inputs(demand: Demand) -> Edit:
    """Return the edit that makes the call compute the demanded gradients and no others."""
    call = demand.call
    if expressions.keyword(call, "inputs"):
        raise Declined("this line passes `inputs=` already", at=call)
    if len(call.args) > 1:
        raise Declined(_BY_POSITION, at=call)
    return edits.set_argument(demand.frame.document, call, "inputs", code_for_inputs(demand))


def code_for_inputs(demand: Demand) -> str:
    """Return an expression that lists the demanded leaves, in the names of the call's frame."""
    if not demand.leaves:
        raise Declined(GRADIENTS_UNUSED, at=demand.call)
    frame = demand.frame
    if demand.optimizer:
        code, options = frame.document.brief(demand.optimizer), frame.resolve(demand.optimizer)
        return _parameters_of_optimizer(demand, code, options)
    if not demand.may_change and (listing := _listed_by_owners(demand)):
        return listing
    return _listed_by_optimizers(demand)


def _listed_by_owners(demand: Demand) -> str | None:
    """List whole modules and then single tensors, if a few of them cover the demand."""
    paths = list(stable_paths(demand.frame))
    modules, left = _whole_modules(paths, demand.leaves)
    if len(modules) == 1 and not left:
        return f"list({modules[0]}.parameters())"
    parts = [f"*{module}.parameters()" for module in modules]
    for code, value in paths:
        if (leaf := _leaf_memory(value)) in left:
            parts.append(code)
            left -= {leaf}
    return None if left or len(parts) > _MOST_PARTS else f"[{', '.join(parts)}]"


def _leaf_memory(value: Value) -> int | None:
    if isinstance(value, TensorObject) and value.info.is_plain_leaf:
        return value.info.memory
    return None


def _whole_modules(
    paths: list[tuple[str, Value]], leaves: frozenset[int]
) -> tuple[list[str], frozenset[int]]:
    """Return the largest modules that hold nothing but `leaves`, and the leaves that remain."""
    modules = []
    for code, value in sorted(paths, key=lambda path: -len(values.parameters(path[1]))):
        held = values.parameters(value)
        if values.is_a(value, nn.Module) and held and held <= leaves and not _has_frozen(value):
            modules.append(code)
            leaves -= held
    return modules, leaves


def _listed_by_optimizers(demand: Demand) -> str:
    parts, left = [], demand.leaves
    for code, value in stable_paths(demand.frame):
        held = values.parameters(value) if values.is_a(value, Optimizer) else frozenset()
        if left & held and held <= demand.leaves:
            parts.append(_parameters_of_optimizer(demand, code, values.only(value)))
            left -= held
    if left:
        reason = "no short way was found to list the parameters that this line should train"
        raise Declined(reason, at=demand.call)
    return " + ".join(parts)


def _parameters_of_optimizer(demand: Demand, code: str, options: values.Values) -> str:
    may_be_frozen = demand.may_change or any(map(_has_frozen, options))
    condition = " if p.requires_grad" if may_be_frozen else ""
    return f'[p for g in {code}.param_groups for p in g["params"]{condition}]'


def _has_frozen(owner: Value) -> bool:
    return any(t.info.is_parameter and not t.info.requires_grad for t in values.own_tensors(owner))


def is_backward_or_grad(callee: Callee) -> bool:
    return is_backward(callee) or is_grad(callee)


def backward_call_at(case: Case, site: Site) -> ast.Call:
    """Return the call at `site`, provided that it runs a backward pass and nothing else."""
    call = site.node
    if isinstance(call, ast.Call) and all(map(is_backward_or_grad, case.frame(site).callees(call))):
        return call
    raise Declined(_NOT_DIRECT, at=site)


def keeping_graph(call: ast.Call, frame: Frame) -> Edit:
    """Return the edit that passes `retain_graph=True` to `backward` or `autograd.grad`."""
    arguments_before_flag = 3 if all(map(is_grad, frame.callees(call))) else 1
    if len(call.args) > arguments_before_flag:
        raise Declined(_BY_POSITION, at=call)
    return edits.set_argument(frame.document, call, "retain_graph", "True")


def keeping_freed_graphs(case: Case) -> list[Edit]:
    """Return the edits that keep earlier calls from freeing what the failing backward needs."""
    sites = dict.fromkeys(freeing.visit.site for _, freeing in case.failure.freed)
    return [keeping_graph(backward_call_at(case, site), case.frame(site)) for site in sites]


def all_backward_calls(case: Case) -> set[ast.Call]:
    """Return the calls that were seen to run a backward pass, and those that may run one."""
    seen = (each.visit.site.node for each in case.trace.backwards)
    return {node for node in seen if isinstance(node, ast.Call)} | {
        node
        for frame in case.program.frames
        for node in own_nodes(*frame.statements)
        if isinstance(node, ast.Call) and any(map(is_backward_or_grad, frame.callees(node)))
    }


def without_retain_graph(case: Case) -> list[Edit]:
    """Remove `retain_graph=` from a program's only backward call, where it just hid the error."""
    site, calls = case.backward.visit.site, all_backward_calls(case)
    flag = expressions.keyword(site.node, "retain_graph")
    if flag is None or calls != {site.node}:
        return []
    return [edits.remove_argument(site.document, calls.pop(), flag)]
