"""An ordinary PyTorch training loop, on handwritten digits seen by a simulated event camera."""

import torch

import fewfire as ff


def main(epochs=3):
    torch.manual_seed(0)
    data = ff.data.load(ff.data.Settings.of("digits"))
    loader = torch.utils.data.DataLoader(data.train, batch_size=32, shuffle=True, collate_fn=ff.data.collate)
    model = ff.nn.Sequential(
        ff.nn.LIF(data.inputs, 128, track_activity=True),
        ff.nn.Readout(128, len(data.classes)),
    )
    x, lengths, _ = next(iter(loader))
    ff.nn.calibrate(model, x, rate=0.05, lengths=lengths)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for epoch in range(1, epochs + 1):
        for x, lengths, labels in loader:
            logits, state = model(x, lengths=lengths)
            loss = torch.nn.functional.cross_entropy(logits, labels) + ff.nn.rate_penalty(state, target=0.05)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        x, lengths, labels = ff.data.collate(list(data.validation))
        with torch.no_grad():
            accuracy = (model(x, lengths=lengths)[0].argmax(1) == labels).float().mean().item()
        print(f"epoch {epoch}: validation accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
