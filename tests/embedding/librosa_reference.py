"""Write librosa's reference outputs, so that the MFCC tests avoid its JIT compilation."""

from pathlib import Path

import librosa
import numpy as np

time = np.arange(3001) / 8000
noise = np.random.default_rng(0).normal(size=len(time))
chirp = np.sin(9000 * time**2) * (time < 0.25) / 2
audio = (chirp + noise * 1e-6 + noise * (time < 0.1) / 20).astype("f4")
audio_16k = librosa.resample(audio, orig_sr=8000, target_sr=16000)
mfcc = librosa.feature.mfcc(y=audio_16k, sr=16000, n_mfcc=13, n_fft=400, hop_length=160, n_mels=40)
mel_options = {"n_fft": 551, "hop_length": 331, "n_mels": 24, "fmin": 120, "fmax": 3500}
audio_22k = librosa.resample(audio, orig_sr=8000, target_sr=22050)
mel_spectrogram = librosa.feature.melspectrogram(y=audio_22k, sr=22050, **mel_options)
np.savez_compressed(
    Path(__file__).with_suffix(".npz"),
    sound=audio,
    at_16000=audio_16k,
    usual=np.vstack([mfcc, *(librosa.feature.delta(mfcc, order=n) for n in (1, 2))]).T,
    log_mel=librosa.power_to_db(mel_spectrogram).T,
)
