"""Lightning trains fewfire's layers as it does any module. Needs `pip install lightning`."""

import lightning
import torch

import fewfire as ff


class Classifier(lightning.LightningModule):
    def __init__(self, inputs, classes):
        super().__init__()
        self.network = ff.nn.Sequential(ff.nn.LIF(inputs, 128), ff.nn.Readout(128, classes))

    def training_step(self, batch, _):
        logits, _ = self.network(batch.x, lengths=batch.lengths)
        return torch.nn.functional.cross_entropy(logits, batch.labels)

    def validation_step(self, batch, _):
        logits, _ = self.network(batch.x, lengths=batch.lengths)
        self.log("accuracy", (logits.argmax(1) == batch.labels).float().mean(), batch_size=len(logits))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(epochs=3):
    torch.manual_seed(0)
    data = ff.data.load(ff.data.Settings.of("digits"))
    train, validation = (
        torch.utils.data.DataLoader(
            split, batch_size=32, shuffle=split is data.train, collate_fn=ff.data.collate
        )
        for split in (data.train, data.validation)
    )
    trainer = lightning.Trainer(
        max_epochs=epochs, accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(data.inputs, len(data.classes)), train, validation)
    accuracy = trainer.callback_metrics["accuracy"].item()
    print(f"validation accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
