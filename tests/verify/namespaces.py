"""Sorts of state that a notebook may hold: how to make, change and read each.

`@` stands for the variable's name.
"""

from typing import NamedTuple


class Sort(NamedTuple):
    make: str
    changes: list[str]
    read: str


PRELUDE = """
import array, collections, copy, dataclasses, functools, io, random, tempfile, types, warnings
from torch.nn.utils import parametrizations, prune
from torch.testing._internal.two_tensor import TwoTensor

def described(t):
    if nn.parameter.is_lazy(t):
        return type(t).__name__
    gradient = t.grad if t.is_leaf else None
    return (type(t).__name__, t.detach().to_dense().tolist(), t.dtype, t._version, t.requires_grad,
            t.is_leaf, gradient is None or described(gradient), len(t._backward_hooks or ()))

def module_state(m):
    tensors = [(name, described(t)) for name, t in (*m.named_parameters(), *m.named_buffers())]
    hooks = [(len(c._forward_hooks), len(c._forward_pre_hooks)) for c in m.modules()]
    return repr(m), tensors, hooks, [c.training for c in m.modules()]

def train(model, optimizer, **zeroing):
    optimizer.zero_grad(**zeroing)
    model(torch.randn(3, 2)).square().sum().backward()
    optimizer.step()

def counter():
    count = 0
    def step(by=1):
        nonlocal count
        count += by
        return count
    return step

class Slotted:
    __slots__ = ("a", "b")

class Countdown:
    left = 50
    def __next__(self):
        self.left -= 1
"""

_TRAINED = "@ = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)); @_opt = torch.optim.{}; {}"
_OPTIMIZERS = [
    "Adam(@.parameters())",
    "AdamW(@.parameters(), fused=True)",
    "SGD(@.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True)",
    "Rprop(@.parameters())",
]

SORTS = {
    "tensor": Sort(
        "@ = torch.rand(2, 3)",
        [
            "@.add_(1)",
            "@[0].zero_()",
            "@.t_()",
            "@.resize_(4, 4).fill_(1)",
            "@.data = torch.ones(2, 2)",
            "@.data.mul_(2)",
            "@.apply_(lambda v: v + 1)",
            "@.numpy()[0] += 1",
            "torch.add(@, 1, out=@)",
            "@ = @ * 2",
            "torch.utils.swap_tensors(@, torch.rand(2, 2))",
        ],
        "described(@)",
    ),
    "leaf": Sort(
        "@ = torch.rand(2, requires_grad=True); @.sum().backward()",
        [
            "(@.requires_grad_() * 2).sum().backward()",
            "@.grad = None",
            "@.requires_grad = False",
            "@.requires_grad_().register_hook(lambda g: g * 2)",
        ],
        "described(@)",
    ),
    "buffer and view": Sort(
        "@ = torch.zeros(3); @_view = @[1:]; @_w = torch.ones(3, requires_grad=True)",
        ["@.copy_(@_w * 3)", "@_view.add_(@_w[1:])", "@_view.mul_(2)"],
        "described(@), described(@_view), @_view.requires_grad and "
        "torch.autograd.grad(@_view.sum(), @_w, retain_graph=True)[0].tolist()",
    ),
    "activation": Sort(
        "@_w = torch.ones(2, requires_grad=True); @ = @_w * 3",
        ["@.mul_(2)", "@.detach_()"],
        "described(@), @.requires_grad and "
        "torch.autograd.grad(@.sum(), @_w, retain_graph=True)[0].tolist()",
    ),
    "sparse": Sort(
        "@ = torch.eye(2).to_sparse()",
        ["@.mul_(2)", "@.add_(torch.ones(2, 2).to_sparse())", "@.zero_()", "@._values().add_(1)"],
        "described(@)",
    ),
    "compressed": Sort(
        "@ = torch.eye(2).to_sparse_csr()",
        ["@.mul_(2)", "@.add_(torch.ones(2, 2).to_sparse_csr())", "@.values().add_(1)"],
        "@.to_dense().tolist()",
    ),
    "wrapper subclass": Sort(
        "@ = TwoTensor(torch.ones(2), torch.zeros(2))", ["@.add_(1)"], "@.a.tolist(), @.b.tolist()"
    ),
    "array": Sort(
        "@ = np.arange(4.0); @_t = torch.from_numpy(@[1:])",
        ["@ += 1", "@_t.mul_(2)", "torch.from_numpy(@).neg_()", "@.shape = (2, 2)"],
        "@.tolist(), @_t.tolist()",
    ),
    "memory map": Sort(
        "@ = np.memmap(tempfile.TemporaryFile(), 'f', 'w+', shape=(2,))", ["@ += 1"], "@.tolist()"
    ),
    "object array": Sort(
        "@ = np.empty(2, object); @[0], @[1] = [], []",
        ["@[0].append(1)", "@[1] = [2]"],
        "@.tolist()",
    ),
    "partial": Sort(
        "@ = functools.partial(lambda t, to: to.append(t.add_(1).item()), torch.zeros(1), to=[])",
        ["@()"],
        "@.args[0].item(), @.keywords",
    ),
    "ordered": Sort(
        "@ = collections.OrderedDict(a=1, b=2, c=3); @.move_to_end('a')",
        ["@['d'] = len(@)", "@.move_to_end(next(iter(@)))", "@.popitem()"],
        "list(@.items())",
    ),
    "containers": Sort(
        "@ = ([1], {2}, collections.deque([3], 2), collections.defaultdict(list), bytearray(2),"
        " array.array('i', [1]), io.StringIO())",
        [
            "@[0].append(1)",
            "@[1].add(len(@[1]))",
            "@[2].append(len(@[2]))",
            "@[3][0].append(1)",
            "@[4].append(1)",
            "@[5].append(1)",
            "@[6].write('x')",
        ],
        "@[:6], @[6].getvalue()",
    ),
    "loader": Sort(
        "@ = torch.utils.data.DataLoader(list(torch.rand(4, 2)), 2, shuffle=True)",
        ["[batch.add_(1) for batch in @]", "@.dataset[0].add_(1)"],
        "[row.tolist() for row in @.dataset]",
    ),
    "closure": Sort("@ = counter()", ["@()"], "@(0)"),
    "global": Sort(
        "@ = 0\ndef @_bump():\n    global @\n    @ += 1", ["@_bump()", "exec('@ += 1')"], "@"
    ),
    "slots": Sort(
        "@ = Slotted(); @.a = 0", ["@.a += 1", "@.b = @.a"], "@.a, getattr(@, 'b', None)"
    ),
    "class": Sort(
        "class @:\n    seen = []\n    n = 0",
        ["@.n += 1", "@().seen.append(1)", "@.extra = @.n"],
        "@.n, @.seen, getattr(@, 'extra', None)",
    ),
    "iterator class": Sort("@ = Countdown()", ["next(@)"], "vars(@)"),
    "generators": Sort(
        "@ = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0),"
        " np.random.RandomState(0)",
        ["@[0].random()", "@[1].random()", "torch.rand(1, generator=@[2])", "@[3].rand()"],
        "[copy.deepcopy(@[i]).random() for i in (0, 1, 3)], @[2].get_state().sum().item()",
    ),
    "module": Sort(
        "@ = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)); @(torch.ones(2)).sum().backward()",
        [
            "@.double()",
            "@.train(not @.training)",
            "@.append(nn.Tanh())",
            "@.register_forward_hook(lambda *_: None)",
            "@.requires_grad_(False)",
            "prune.random_unstructured(@[0], 'weight', 1)",
            "parametrizations.spectral_norm(@[1])",
            "@.zero_grad()",
        ],
        "module_state(@)",
    ),
    "lazy module": Sort("@ = nn.LazyLinear(2)", ["@(torch.ones(3))"], "module_state(@)"),
    **{
        f"{optimizer} {stage}": Sort(
            _TRAINED.format(optimizer, earlier),
            [
                "train(@, @_opt)",
                "train(@, @_opt, set_to_none=False)",
                "@_opt.param_groups[0]['lr'] /= 2",
            ],
            "module_state(@), @_opt.state_dict()",
        )
        for optimizer in _OPTIMIZERS
        for stage, earlier in (("new", "pass"), ("used", "train(@, @_opt)"))
    },
}
