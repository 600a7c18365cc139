"""Transcribe speech with wav2vec2: `python wav2vec2.py speech.wav`, for 16 kHz, 16-bit mono audio."""

import sys
import wave

import torch
from transformers import AutoModelForCTC, AutoProcessor

if len(sys.argv) != 2:
    sys.exit(__doc__)
with wave.open(sys.argv[1]) as recording:
    if (recording.getframerate(), recording.getsampwidth(), recording.getnchannels()) != (16_000, 2, 1):
        sys.exit(f"{sys.argv[1]} is not 16 kHz, 16-bit mono audio")
    samples = torch.frombuffer(bytearray(recording.readframes(recording.getnframes())), dtype=torch.int16)

NAME = "facebook/wav2vec2-base-960h"
device = "cuda" if torch.cuda.is_available() else "cpu"
processor = AutoProcessor.from_pretrained(NAME)
model = AutoModelForCTC.from_pretrained(NAME).to(device)
model = torch.compile(model, backend="stepwell", options={"fallback": "error"})

audio = processor(samples.numpy() / 2**15, sampling_rate=16_000, return_tensors="pt").to(device)
with torch.no_grad():
    print(processor.batch_decode(model(**audio).logits.argmax(-1))[0])
