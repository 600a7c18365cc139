"""Export wav2vec2 for transcribe.c: `python export_wav2vec2.py`, or with `sm_90` behind it for an H100."""

import sys

import torch
from transformers import AutoModelForCTC

import stepwell


class Transcriber(torch.nn.Module):
    """From 16-bit samples to the likeliest letter in each frame, so that C has no arithmetic to do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, samples):
        audio = samples / 2**15
        audio = (audio - audio.mean()) / (audio.var(correction=0) + 1e-7).sqrt()
        return self.model(audio[None]).logits[0].argmax(-1)


def export(model, target):
    samples, length = torch.zeros(16_000, dtype=torch.int16), torch.export.Dim.DYNAMIC(min=1000)
    stepwell.export(Transcriber(model), (samples,), "wav2vec2.stepwell", None, ({0: length},), target)
    stepwell.export_c("wav2vec2.stepwell")


if __name__ == "__main__":
    export(AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"), "".join(sys.argv[1:2]) or "cpu")
