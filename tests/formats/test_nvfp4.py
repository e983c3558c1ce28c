import torch

from sglang_laguna.formats.nvfp4 import Nvfp4Matrix

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def e4m3(byte):
    sign, exponent, mantissa = (-1) ** (byte >> 7), byte >> 3 & 15, byte & 7
    return sign * (
        mantissa / 8 * 2**-6 if exponent == 0 else (1 + mantissa / 8) * 2 ** (exponent - 7)
    )


def test_every_code_and_finite_scale_decodes_exactly():
    finite = [byte for byte in range(256) if byte & 0x7F != 0x7F]
    scales = torch.tensor(finite, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    codes = torch.tensor([2 * i | (2 * i + 1) << 4 for i in range(8)], dtype=torch.uint8)
    multiplier = torch.tensor(1 / 17024)
    weights = Nvfp4Matrix(codes.expand(len(finite), 8), scales, multiplier).dequantize(
        torch.float64
    )
    expected = [[value * e4m3(byte) * multiplier.item() for value in E2M1] for byte in finite]
    assert weights.tolist() == expected
