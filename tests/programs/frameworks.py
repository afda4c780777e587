"""Trains under a framework, and prints the losses: `frameworks.py trainer|lightning|compiled [leak]`."""

import json
import sys

import torch
from torch import nn

LEAKS = "leak" in sys.argv
STEPS = 14
kept = []


def trainer():
    import transformers

    class Tuner(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            losses.append(output.loss.item().hex())
            if LEAKS:
                kept.append(output.logits.detach())
            return output.loss

    losses = []
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".h.5." in name)  # the last block, to be quick
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50_000, (STEPS, 8))]
    options = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "output", per_device_train_batch_size=1, max_steps=STEPS, dataloader_num_workers=2, **options
    )
    Tuner(model, arguments, train_dataset=data).train()
    return {"losses": losses}


def lightning():
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(32, 4096), nn.ReLU(), nn.Linear(4096, 32))

        def training_step(self, batch, _):
            hidden = self.net[:2](batch)
            loss = (self.net[2](hidden) - batch).square().mean()
            losses.append(loss.item().hex())
            if LEAKS:
                kept.append(hidden.detach())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    losses = []
    data = torch.utils.data.DataLoader(torch.randn(64 * STEPS, 32), batch_size=64)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=2, accelerator="cpu", **options).fit(Regressor(), data)
    return {"losses": losses}


def compiled():
    from torch._dynamo.utils import counters

    model = nn.Sequential(nn.Linear(32, 4096), nn.GELU(), nn.Linear(4096, 4096 // 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    forward = torch.compile(model, backend="aot_eager")
    losses = []
    for step in range(STEPS):
        output = forward(torch.randn(512, 32))
        loss = output.square().mean()
        optimizer.zero_grad()
        if step < STEPS // 2:
            loss.backward()
        else:
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
        if LEAKS:
            kept.append(output.detach())
    return {"losses": losses} | {
        name: counters[name] for name in ("frames", "graph_break", "stats", "compiled_autograd")
    }


torch.manual_seed(0)
print(json.dumps(globals()[sys.argv[1]]()))
