"""Dense and grouped products: which kernel serves, and what is decoded for it."""

import torch
from torch import Tensor

from lowp_triton import gemm, thin, tiles
from lowp_triton.operands import Operand, Product, as_floats, operand


def _product(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None,
    layout: str,
    out: Tensor,
) -> Product:
    left, right = operand(a, a_scale, layout[0] == "N"), operand(b, b_scale, layout[1] == "T")
    if left.data.shape[2] == 0:
        # Kernels assume a K. One column of zeros, without the scales, gives the same result.
        zero = b.new_zeros(())
        left, right = (
            Operand(zero.expand(*each.data.shape[:2], 1), None) for each in (left, right)
        )
    return Product(left, right, bias, out)


def _float_b(product: Product, k_major: bool) -> Operand:
    return as_floats(product.b, k_major, product.b_type, scaled=product.b_type == torch.float32)


def _multiply_in_panels(product: Product) -> None:
    """Decodes a panel of each operand at a time, which bounds the scratch memory."""
    m, n = product.out.shape
    k_major = product.a.k_major, product.b.k_major
    if max(m, n) <= tiles.PANEL:
        a, b = product.float_a(k_major[0]), _float_b(product, k_major[1])
        gemm.multiply(product._replace(a=a, b=b), k_major)
        return
    height, width = (tiles.panel_length(size) for size in (m, n))
    for column in range(0, n, width):
        columns = slice(column, column + width)
        bias = None if product.bias is None else product.bias[:, columns]
        b = _float_b(product._replace(b=product.b.rows(column, width)), k_major[1])
        for row in range(0, m, height):
            a = product._replace(a=product.a.rows(row, height)).float_a(k_major[0])
            gemm.multiply(Product(a, b, bias, product.out[row : row + height, columns]), k_major)
            del a
        del b


def matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None,
    layout: str,
    out: Tensor,
) -> None:
    if out.numel() == 0:
        return
    product = _product(a, b, a_scale, b_scale, None if bias is None else bias[None], layout, out)
    # Unaligned weights get a quarter of the rows to a tile, and each tile decodes them again.
    if len(out) <= tiles.FEW_ROWS / (1 if product.b.aligned else 4):
        thin.multiply(product)
    else:
        _multiply_in_panels(product)


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None,
    layout: str,
    group_list: Tensor,
    counts: bool,
    out: Tensor,
) -> None:
    splits_k = layout == "TN"
    if out.numel() == 0 or len(group_list) == 0 or len(a) == 0:
        out.zero_()
        return
    product = _product(a, b, a_scale, b_scale, bias, layout, out)
    if not splits_k and len(a) <= tiles.FEW_ROWS * len(group_list):
        thin.multiply(product, group_list, counts)
        return
    # The dimension that the groups split is never the consecutive one: their edges are unaligned.
    k_major = (False, False) if splits_k else (True, product.b.k_major)
    left, right = product.float_a(k_major[0]), _float_b(product, k_major[1])
    gemm.multiply(product._replace(a=left, b=right), k_major, group_list, counts)
