"""The benchmark's trial: a small convolutional network, fed batch by batch from the CPU as by a data loader."""

import optuna

import tunequeue

NO_GPU = "the CPU"
_BATCH_SIZES = (32, 64, 128, 256)
_STEPS_PER_REPORT = 100


def train(trial: optuna.Trial, steps: int) -> float:
    import torch
    from torch import nn

    device = tunequeue.current().device
    trial.set_user_attr("hardware", torch.cuda.get_device_name() if device == "cuda" else NO_GPU)
    batch_size = _BATCH_SIZES[trial.number % len(_BATCH_SIZES)]  # by number, so that all settings do the same work
    images = torch.randn(2048, 1, 28, 28)
    labels = images.flatten(1)[:, :10].argmax(1)
    convolutions = nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 6 * 6, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-4, 1e-2, log=True))
    for step in range(1, steps + 1):
        batch = torch.randint(len(images), (batch_size,))
        loss = nn.functional.cross_entropy(model(images[batch].to(device)), labels[batch].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % _STEPS_PER_REPORT == 0:
            trial.report(loss.item(), step)
    return loss.item()
