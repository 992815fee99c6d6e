"""A custom backward computes its gradient in the saved input, which an earlier product also needs."""
# kind: saved-modified
# compare: gain.grad; offset.grad

# %% setup
import torch
torch.manual_seed(0)

class HalfSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 0.5 * x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return x.mul(grad)

gain = torch.randn(4, requires_grad=True)
offset = torch.randn(4, requires_grad=True)

# %% check
shifted = offset + 1
linear_term = gain * shifted
loss = linear_term.sum() + HalfSquare.apply(shifted).mean()
loss.backward()
