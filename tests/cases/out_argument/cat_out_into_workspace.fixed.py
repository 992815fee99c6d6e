"""A fusion module concatenates its branches into a workspace to avoid an allocation."""
# kind: out-argument
# compare: fuse.audio.weight.grad; fuse.video.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class Fuse(nn.Module):
    def __init__(self):
        super().__init__()
        self.audio, self.video = nn.Linear(2, 3), nn.Linear(4, 3)
        self.workspace = torch.empty(5, 6)

    def forward(self, sound, frames):
        return torch.cat([self.audio(sound), self.video(frames)], dim=1)

fuse = Fuse()

# %% check
loss = fuse(torch.randn(5, 2), torch.randn(5, 4)).pow(2).mean()
loss.backward()
