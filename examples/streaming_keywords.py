"""Keyword spotting one frame at a time, with a Delta LSTM that was trained on whole clips.

So that it needs no recordings, the "words" are tones that rise, fall or hold among 16 noisy bands.
For speech, load a run of `fewfire train speech-commands` with `ff.training.load_run` and stream its model.
"""

import torch

import fewfire as ff

WORDS = ("silence", "rise", "fall", "hold")
FRAMES, BANDS = 30, 16


def speak(labels):
    """[frames, clips, bands] features."""
    time = torch.linspace(-1, 1, FRAMES)[:, None]
    pitch = 6 + 4 * torch.rand(len(labels)) + time * torch.tensor([0.0, 5.0, -5.0, 0.0])[labels]
    tone = 3 * torch.exp(-0.5 * (torch.arange(BANDS) - pitch[..., None]) ** 2) * (labels > 0)[:, None]
    return tone + 0.05 * torch.randn_like(tone)


def utterances(labels):
    """Says each column of `labels` as one stream."""
    return torch.cat([speak(row) for row in labels])


def main():
    torch.manual_seed(0)
    model = ff.nn.Sequential(ff.nn.DeltaLSTM(BANDS, 32, threshold=0.1), torch.nn.Linear(32, len(WORDS)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(120):
        labels = torch.randint(len(WORDS), (3, 16))
        logits, _ = model(utterances(labels))
        loss = torch.nn.functional.cross_entropy(logits[FRAMES - 1 :: FRAMES].flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    said, heard, state = torch.randint(len(WORDS), (20, 1)), [], None
    with torch.inference_mode():
        for number, frame in enumerate(utterances(said).split(1), start=1):
            logits, state = model(frame, state)  # All that the model remembers is in `state`.
            if number % FRAMES == 0:
                heard.append(logits.argmax().item())
    print("said: ", *(WORDS[word] for word in said.flatten()))
    print("heard:", *(WORDS[word] for word in heard))
    return (torch.tensor(heard) == said.flatten()).float().mean().item()


if __name__ == "__main__":
    main()
