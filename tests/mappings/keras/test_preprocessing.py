"""The preprocessing layers, against both versions of Keras."""

import importlib

import pytest

from graphferry.mappings import keras_table
from tests.arrays import floats, ints, strings
from tests.mappings.keras.expressions import assert_each_agrees

TEXTS = strings("The cat, the HAT!", "", "a cat  sat on the mat", "naïve dog's hat")
ARRAYS = {
    "x": floats(4, 3, 2),
    "im": floats(4, 6, 7, 3, low=0, high=1),
    "pixels": ints(4, 6, 7, 3, low=0, high=256, dtype="uint8"),
    "ids": ints(4, 3, low=0, high=6, dtype="int64"),
    "id": ints(4, 1, low=0, high=6),
    "words": strings("a", "", "zz", "b", "c", "a", "b", "q", "", "b", "b", "é").reshape(4, 3),
    "texts": TEXTS.reshape(4, 1),
    "wave": floats(4, 60, 2),
}
MODES = ["'int'", "'multi_hot'", "'count'"]
COMMON = [
    "Rescaling(0.5, -1)(pixels), Rescaling([1, 2, 3])(im)",
    "Normalization(mean=[1, 2], variance=[4, 0])(x), Normalization(None, 1, 2, invert=True)(x)",
    "adapted(Normalization(1), 'x')(x), adapted(Normalization((1, 2)), 'x')(x)",
    "Resizing(4, 9)(im), Resizing(9, 4, 'nearest')(pixels), Resizing(5, 5)(pixels)",
    "Resizing(3, 8, 'bicubic', crop_to_aspect_ratio=True)(im)",
    "CenterCrop(3, 4)(pixels), CenterCrop(8, 5)(im), RandomCrop(3, 5)(im)",
    "RandomFlip()(pixels), RandomRotation(0.1)(pixels), RandomZoom(0.1)(pixels)",
    "RandomTranslation(0.1, 0.1)(pixels), RandomBrightness(0.1)(pixels), RandomContrast(0.1)(pixels)",
    "Discretization([-1, 0, 0.5])(x), adapted(Discretization(num_bins=3), 'x')(x)",
    "Discretization([1, 3], output_mode='one_hot')(id), Discretization([1], output_mode='count')(ids)",
    "CategoryEncoding(6)(ids), CategoryEncoding(6, 'one_hot')(id)",
    "CategoryEncoding(6, 'count')(ids, count_weights=x[:, :, 0])",
    "Hashing(5)(words), Hashing(5, '', 7)(words), Hashing(9, 0, (1, 2), 'multi_hot')(ids)",
    "HashedCrossing(50)((id, texts)), HashedCrossing(5, 'one_hot')((id, id))",
    *(f"StringLookup(vocabulary=['a', 'b'], mask_token='', output_mode={m})(words)" for m in MODES),
    *(f"adapted(IntegerLookup(4, 2, 0, output_mode={m}), 'ids')(ids)" for m in MODES),
    "adapted(StringLookup(6, 3), 'words')(words), adapted(StringLookup(), 'words')(words)",
    "IntegerLookup(9, vocabulary=[5, 1], output_mode='one_hot', pad_to_max_tokens=True)(id)",
    "IntegerLookup(num_oov_indices=0, vocabulary=[5, 1, 4, 3, 2, 0])(ids)",
    "StringLookup(vocabulary=['a', 'b'], mask_token='', invert=True)(ids)",
    "IntegerLookup(vocabulary=[7, 8], invert=True)(ids)",
    "StringLookup(vocabulary=['a', 'b'], idf_weights=[1.0, 3.0], output_mode='tf_idf')(words)",
    *(f"adapted(TextVectorization(9, ngrams=2, output_mode={m}), 'texts')(texts)" for m in MODES),
    "adapted(TextVectorization(output_mode='tf_idf'), 'texts')(texts)",
    "adapted(TextVectorization(8, 'lower', 'character', output_sequence_length=19), 'texts')(texts)",
    "TextVectorization(None, None, None, (1, 3), 'int', 3, vocabulary=['a', 'b c a'])(words)",
]
AUGMENTATIONS = """AugMix CutMix MixUp Mosaic RandAugment RandomColorJitter RandomErasing
    RandomElasticTransform RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective
    RandomShear Solarization"""
ADJUSTMENTS = "RandomColorDegeneration RandomHue RandomSaturation RandomSharpness"
CLAHE = "ContrastLimitedAdaptiveHistogramEqualization"
SPECTRA = ["'log'", "'psd'", "'stft'", "'imag'", "'magnitude'"]
OWN = {
    2: ["RandomHeight(0.1)(im), RandomWidth(0.1)(pixels)"],
    3: [
        *(f"{name}()(pixels)" for name in AUGMENTATIONS.split()),
        *(f"{name}(0.5)(pixels)" for name in ADJUSTMENTS.split()),
        "RandomPosterization(2)(pixels), MaxNumBoundingBoxes(2)(im), AutoContrast((0, 1))(im)",
        "Resizing(9, 4, pad_to_aspect_ratio=True, antialias=True, data_format='channels_first')(im)",
        f"{CLAHE}((0, 1), 40, (2, 3))(im), {CLAHE}(clip_limit=0, tile_grid_size=(3, 1))(im * 255)",
        f"{CLAHE}((0, 1), tile_grid_size=(2, 2), data_format='channels_first')(im)",
        "Pipeline([Rescaling(2), RandomFlip(), CenterCrop(2, 2)])(im)",
        "CategoryEncoding(4, 'one_hot')(ids), Hashing(5)(x)",
        "IntegerLookup(None, 3, vocabulary=[1], oov_method='farmhash', salt=3)(ids)",
        "MelSpectrogram(16, 4, 12, sampling_rate=800, num_mel_bins=4, ref_power=1e-4)(wave[..., 0])",
        "MelSpectrogram(16, 8, num_mel_bins=3, power_to_db=False, mag_exp=1.0)(wave[..., 0])",
        *(f"STFTSpectrogram({mode}, 8, 3, 16)(wave)" for mode in SPECTRA),
        "STFTSpectrogram('real', 8, padding='same', expand_dims=True)(wave)",
    ],
}


def adapted(layer, name):
    layer.adapt(ARRAYS[name])
    return layer


@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.exhaustive), 3])
@pytest.mark.filterwarnings("ignore")
def test_every_layer(tmp_path, version):
    keras = importlib.import_module({2: "tf_keras", 3: "keras"}[version])
    lines, names = "\n".join(COMMON + OWN[version]), {**vars(keras.layers), "adapted": adapted}
    tested = assert_each_agrees(keras, lines, names, ARRAYS, tmp_path / "m.keras")
    mappings = keras_table().mappings
    mapped = {op for op, (each, *_) in mappings.items() if "preproc" in each.function.__module__}
    # Keras 3.16 cannot use Equalization in a model.
    assert (mapped & names.keys()) - tested <= {"Equalization"}
