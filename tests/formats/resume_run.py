"""A script that resumes a `Run` in the middle of its second epoch, and checks how it ends.

The checkpoint is that of `train(steps=4)`. The rest must be what an unbroken run does, so the order
of the rows and the seeds are held too.
"""

import torch
from torch.utils.data import DataLoader

from shoal.torch import Run


def train(steps, checkpoint):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    for parameter in model.parameters():
        parameter.data = torch.linspace(-1, 0.5, parameter.numel()).view_as(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "losses": []}
    state |= {"total": torch.zeros(()), "generator": torch.Generator(), "last": {"epoch": -1}}
    loader, taken = DataLoader(torch.arange(40.0).view(20, 2).sin(), 4, shuffle=True), []
    with Run(state, partitions=2, seed=7, checkpoint=checkpoint) as run:
        for step in run.steps(loader, steps=steps):
            for x in step:
                loss = (model(x) - torch.rand(4, 2)).square().mean()
                loss.backward()
                step.log(loss=loss)
            optimizer.step()
            scheduler.step()
            state["total"] += torch.rand((), generator=state["generator"])
            state["losses"].append(step.metrics["loss"])
            state["last"]["epoch"] = step.epoch
            taken.append(step.number)
    return taken, [model.state_dict(), state["total"], state["losses"], state["last"]]


if __name__ == "__main__":
    taken, resumed = train(7, ".")
    assert taken == [4, 5, 6], taken
    torch.testing.assert_close(resumed, train(7, None)[1], rtol=1e-4, atol=1e-4)
