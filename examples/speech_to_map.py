"""Plot a directory of audio files as an interactive map, colored by subdirectory.

python examples/speech_to_map.py speech
"""

import sys

import fx


def main(directory):
    clips = fx.Model.of(fx.MFCC(deltas=1)).read(directory).collect()
    # The first coefficients have much larger variance than the rest, so standardize them.
    points = fx.Model.of(fx.PCA(standardize=True), fx.UMAP(random_state=0)).fit_transform(
        clips.values
    )
    fx.plot.interactive(points, columns=clips.ids, title="Speech").save("speech.html")
    print(f"Saved speech.html, with {len(clips)} recordings")


if __name__ == "__main__":
    main(sys.argv[1])
