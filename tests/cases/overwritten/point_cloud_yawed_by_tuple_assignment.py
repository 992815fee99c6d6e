"""A point cloud method rotates about the vertical axis by assigning both coordinates at once."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: yaw.grad; shift.grad; loss; cloud.xyz

# %% setup
import torch
torch.manual_seed(0)
yaw = torch.tensor(0.4, requires_grad=True)
shift = torch.zeros(3, requires_grad=True)
scan, reference = torch.randn(6, 3), torch.randn(6, 3)

class Cloud:
    def __init__(self, xyz):
        self.xyz = xyz.clone()

    def translate(self, t):
        self.xyz += t
        return self

    def rotate_z(self, angle):
        c, s = angle.cos(), angle.sin()
        x, y = self.xyz[:, 0], self.xyz[:, 1]
        self.xyz[:, 0], self.xyz[:, 1] = (  # <- saves  # <- writes
            c * x - s * y,
            s * x + c * y,
        )
        return self

# %% check
cloud = Cloud(scan).translate(shift).rotate_z(yaw)
loss = (cloud.xyz - reference).norm(dim=1).mean()
loss.backward()
