import gzip
import io
import zlib

import numpy as np
import tensorflow as tf
from PIL import Image

from graphferry.graph.dtypes import as_array
from tests.arrays import awkward, bools, complexes, floats, ints, strings
from tests.mappings.tensorflow.cases.shapes import i32, scalar
from tests.mappings.tensorflow.harness import case, raw

RANDOM = np.random.default_rng(0)
BYTES = strings(*(RANDOM.bytes(length) for length in [*range(18), 300]))
RAW = strings(*(RANDOM.bytes(8) for _ in range(4))).reshape(2, 2)
# Mostly the bytes that lead and continue long characters, in any order.
POOL = np.frombuffer(b"\0\0\1a\x10\x80\x9f\xa0\xbf\xc0\xc2\xd8\xdc\xe0\xed\xf0\xf4\xff", np.uint8)
MALFORMED = strings("aÉ\t日😀", *(RANDOM.choice(POOL, n % 10).tobytes() for n in range(399)))
CODES = i32(97, 0xD800, 0x1F600, -1, 0xFFFE, 0x110000, 0)
RECORDS = strings('1,"a,""b""",2.5', ",,", "\n-3,NA, 1e3 ", '"4","",NA')


def smooth(*shape, dtype=np.uint8):
    slope = np.add.outer(np.arange(shape[-3]), np.arange(shape[-2]))[..., None]
    return (3 * slope + ints(*shape, low=0, high=9)).astype(dtype)


def parsed(x, dtype=None):
    text = tf.make_tensor_proto(x, dtype, (2, 2)).SerializeToString()
    return raw("ParseTensor", serialized=as_array(text), out_type=dtype)


def round_trip(x):
    return tf.io.serialize_tensor(x), tf.io.parse_tensor(tf.io.serialize_tensor(x), x.dtype)


def image_file(pixels, format, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return as_array(file.getvalue())


NOISE = ints(37, 50, 3, low=0, high=256, dtype=np.uint8)


def cropped(subsampling, window, **attrs):
    contents = image_file(NOISE, "JPEG", subsampling=subsampling)
    return raw("DecodeAndCropJpeg", contents=contents, crop_window=i32(*window), **attrs)


def formatted(summarize, *inputs):
    return raw(
        "StringFormat", inputs=list(inputs), template="a %s," * len(inputs), summarize=summarize
    )


CASES = [
    cropped("4:2:0", [0, 16, 37, 18]),
    cropped("4:2:0", [5, 3, 20, 44], dct_method="INTEGER_ACCURATE"),
    cropped("4:2:2", [17, 32, 4, 4]),
    cropped("4:2:0", [17, 16, 4, 6], fancy_upscaling=False),
    cropped("4:2:0", [30, 0, 8, 4]).using(fails="not inside"),
    raw("ExtractJpegShape", contents=image_file(NOISE[..., 0], "JPEG")),
    raw("DecodeBmp", contents=image_file(NOISE[:3, :5], "BMP")),
    *(raw("DecodeGif", contents=image_file(NOISE[:3, :5], format)) for format in ("GIF", "PNG")),
    raw("UnicodeScript", input=np.arange(-1, 0x110001, 1, np.int32)),
    formatted(
        2,
        ints(5, 1, 6),
        BYTES[:12],
        BYTES[3, ...],
        strings("é'\"\\\n"),
        bools(4),
        ints(2, 0),
        ints(0),
    ),
    formatted(
        -1,
        awkward(16),
        floats(2, dtype=np.float64),
        floats(2, dtype=np.float16),
        ints(dtype=np.int8),
    ),
    formatted(0, ints(), ints(2, 2)),
    raw("StringToHashBucket", string_tensor=BYTES, num_buckets=2**62 + 1),
    raw("StringToHashBucketStrong", input=BYTES, num_buckets=2**62 + 1, key=[-3, 2**40]),
    *(raw("EncodeBase64", input=BYTES, pad=pad) for pad in (False, True)),
    raw("DecodeBase64", input=strings("", "YQ", "YQ==", "YR", "YWI=", "Y-_a")),
    *(
        raw("DecodeBase64", input=strings(text)).using(fails="base64")
        for text in ("YQ=", "Y+/a", "Y")
    ),
    raw("DecodeCompressed", bytes=strings(zlib.compress(b"abc" * 2**19)), compression_type="ZLIB"),
    raw(
        "DecodeCompressed",
        bytes=strings(gzip.compress(b"ab", mtime=0) * 2, b""),
        compression_type="GZIP",
    ),
    raw("DecodeCompressed", bytes=BYTES),
    raw("DecodeCompressed", bytes=BYTES, compression_type="ZLIB").using(fails="decompress"),
    raw("DecodeRaw", bytes=RAW, out_type=tf.int8),
    raw("DecodeRaw", bytes=RAW, out_type=tf.uint16),
    raw("DecodeRaw", bytes=RAW, out_type=tf.complex64, little_endian=False),
    raw("DecodeRaw", bytes=as_array(b"\0\1"), out_type=tf.bool),
    *(raw("DecodeRaw", bytes=texts, out_type=tf.int32) for texts in (strings("", ""), RAW[:0])),
    raw("DecodeRaw", bytes=BYTES[1:], out_type=tf.uint8).using(fails="same length"),
    raw("DecodeRaw", bytes=BYTES[3:4], out_type=tf.int16).using(fails="multiple of 2"),
    raw(
        "DecodePaddedRaw",
        input_bytes=BYTES,
        fixed_length=scalar(8),
        out_type=tf.int32,
        little_endian=False,
    ),
    raw("DecodeCSV", records=RECORDS, record_defaults=[i32(7), ["?"], floats()], na_value="NA"),
    raw(
        "DecodeCSV",
        records=strings(['a"b;1;x;', ";2;;;more"]),
        record_defaults=[np.int64([]), ["?"]],
        field_delim=";",
        use_quote_delim=False,
        select_cols=[1, 3],
    ),
    *(
        raw("DecodeCSV", records=strings(text), record_defaults=[i32(), [""]]).using(fails=reason)
        for text, reason in [
            ("1", "2 fields"),
            (",a", "required"),
            ('1,a"', "quote"),
            ("1,a\n", "line"),
        ]
    ),
    *(
        case("round_trip", round_trip, x)
        for x in (floats(), ints(2, 0), bools(3), RAW, complexes(2), floats(2, dtype=np.float16))
    ),
    parsed([1.5, 2], tf.float16),
    parsed([1 + 2j], tf.complex64),
    parsed([-3], tf.int8),
    raw("ParseTensor", serialized=as_array(b"\x08\x01"), out_type=tf.int32).using(fails="of int32"),
    *(
        raw("UnicodeDecodeWithOffsets", input=MALFORMED, input_encoding=encoding)
        for encoding in (
            "utf8",
            "UTF-16-BE",
            "UTF-16LE",
            "UTF-32-BE",
            "UTF-32-LE",
            "US-ASCII",
            "latin1",
        )
    ),
    raw(
        "UnicodeDecodeWithOffsets",
        input=MALFORMED.reshape(2, -1),
        input_encoding="UTF-8",
        errors="ignore",
        replace_control_characters=True,
    ),
    raw(
        "UnicodeDecode",
        input=MALFORMED,
        input_encoding="UTF-8",
        replacement_char=63,
        Tsplits=tf.int32,
    ),
    raw("UnicodeDecode", input=MALFORMED, input_encoding="UTF-8", errors="strict").using(
        fails="valid"
    ),
    *(
        raw(
            "UnicodeEncode",
            input_values=CODES,
            input_splits=i32(0, 3, 3, 7),
            output_encoding=to,
            errors=errors,
        )
        for to, errors in [("UTF-8", "replace"), ("UTF-16-BE", "ignore"), ("UTF-32-BE", "replace")]
    ),
    *(
        raw(
            "UnicodeTranscode",
            input=texts,
            input_encoding="UTF-8",
            output_encoding="UTF-16-BE",
            errors=errors,
            replace_control_characters=True,
        )
        for texts, errors in [(MALFORMED.reshape(2, -1), "replace"), (MALFORMED[0, ...], "ignore")]
    ),
    raw("EncodePng", image=smooth(150, 200, 3)),
    raw("EncodePng", image=smooth(2, 9, 1, 2), compression=9),
    raw("EncodePng", image=smooth(1, 300, 1), compression=0),
    raw("EncodePng", image=smooth(20, 30, 4, dtype=np.uint16) * np.uint16(99), compression=1),
    raw("EncodeJpeg", image=smooth(9, 20, 1), format="grayscale", progressive=True),
    raw(
        "EncodeJpeg",
        image=smooth(9, 20, 3),
        quality=30,
        optimize_size=True,
        chroma_downsampling=False,
        density_unit="cm",
        x_density=7,
        xmp_metadata="<x/>",
    ),
    raw("EncodeJpegVariableQuality", images=smooth(21, 30, 3), quality=scalar(60)),
]
