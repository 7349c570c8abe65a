from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import snapreg


class Normalize(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))

    def forward(self, image):
        return image / 255 - self.mean


class Images(Dataset):
    def __init__(self, top, transform):
        self.paths, self.transform = sorted(Path(top).glob("*.png")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        pixels = torch.from_numpy(np.array(Image.open(self.paths[index])))
        return self.transform(pixels.permute(2, 0, 1))


@snapreg.cached("snapshots")
@torch.no_grad()
def tensors(directory, dataset, dtype):
    batches = list(DataLoader(dataset, batch_size=2, num_workers=1))
    torch.save(torch.cat(batches).to(dtype), f"{directory}/images.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    layers = Normalize([0.5, 0.4, 0.3]), nn.Conv2d(3, 1, 1), nn.AvgPool2d(2)
    print(tensors(Images("images", nn.Sequential(*layers).requires_grad_(False)), torch.bfloat16))
