"""A custom square root keeps its result for backward; self-distances are then masked for a nearest-neighbour loss."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: pts.grad; loss; dist

# %% setup
import torch
torch.manual_seed(0)
pts = torch.randn(5, 2, requires_grad=True)

class StableSqrt(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clamp(min=0).sqrt()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        (root,) = ctx.saved_tensors
        return grad / (2 * root).clamp(min=1e-4)

def pairwise(p):
    sq = (p.unsqueeze(0) - p.unsqueeze(1)).pow(2).sum(-1)
    return StableSqrt.apply(sq)  # <- saves

# %% check
dist = pairwise(pts)
dist.fill_diagonal_(100.0)  # <- writes
nearest, _ = dist.min(dim=1)
loss = -nearest.log().mean()
loss.backward()
