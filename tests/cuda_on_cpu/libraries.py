"""cuBLAS, cuSOLVER and Thrust by NumPy and LAPACK, with the arguments that NVIDIA documents.

As on a device, a factorisation that fails raises nothing, and leaves whatever it had written.
"""

import ctypes
import math
import sys
import types

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import as_strided

from . import runtime

FLOATS = {0: np.float32, 1: np.float64}
# Batched eigh needs about this many values of workspace for each matrix, counted in 32 bits.
JACOBI_WORKSPACE, MAX_WORKSPACE = 1040, 2**31

factorisations = []


def values_at(address, count, dtype):
    memory = (ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memory, dtype)


def matrices_at(address, dtype, rows, columns, leading, count=1, step=0):
    """Column-major."""
    assert leading >= max(rows, 1), "cuBLAS would refuse this leading dimension"
    first = values_at(address, 1, dtype)
    return as_strided(first, (count, rows, columns), np.array([step, 1, leading]) * first.itemsize)


def matrix_at(*where):
    return matrices_at(*where)[0]


def addresses_at(address, count):
    return values_at(address, count, np.uintp).tolist()


def on_host(array):
    return as_strided(values_at(array.data.ptr, 1, array.dtype), array.shape, array.strides)


def on_device(values):
    import cupy

    array = cupy.empty(values.shape, values.dtype)
    if values.size:
        on_host(array)[...] = values
    return array


def count_call(traffic, launches=1):
    runtime.counters.launches += launches
    runtime.counters.traffic += traffic


def count_factorisation(name, matrices, launches=1):
    """It reads its operand, and writes as much."""
    factorisations.append((name, *matrices.shape))
    count_call(2 * matrices.nbytes, launches)


def eigh(matrix, lower=True):
    if not np.isfinite(matrix).all():
        return np.full_like(matrix[0], np.nan), np.full_like(matrix, np.nan)
    return scipy.linalg.eigh(matrix, lower=lower, driver="evd")


def svd(matrix):
    finite = np.isfinite(matrix).all()
    parts = scipy.linalg.svd(np.nan_to_num(matrix * finite), False, lapack_driver="gesvd")
    return parts if finite else [part * np.nan for part in parts]


def jacobi_svd(matrix):
    """cuSOLVER takes a batch by Jacobi's method, whose null vectors and rounding are its own."""
    if not np.isfinite(matrix).all() or not matrix.any():
        return svd(matrix)
    if len(matrix) < matrix.shape[1]:
        right, values, left = jacobi_svd(matrix.T)
        return left.T, values, right.T
    gejsv = scipy.linalg.get_lapack_funcs("gejsv", (matrix,))
    values, left, right, work, *_ = gejsv(matrix, joba=0, jobr=0, jobp=0)
    return left, values * (work[0] / work[1]), right.T


# cuBLAS


@np.errstate(all="ignore")
def multiply(a, b, out):
    repeated = a.ctypes.data == b.ctypes.data
    count_call(a.nbytes + b.nbytes * (not repeated) + out.nbytes)
    # Given one array twice, NumPy would make the product exactly symmetric, as cuBLAS does not.
    out[...] = a @ (b.copy("K") if repeated else b)


def operand(transposed, address, kind, rows, columns, leading, count, step):
    if transposed:
        return matrices_at(address, FLOATS[kind], columns, rows, leading, count, step).mT
    return matrices_at(address, FLOATS[kind], rows, columns, leading, count, step)


def gemm_strided(handle, op_a, op_b, m, n, k, alpha, *rest):
    a, kind, lda, step_a, b, _, ldb, step_b, beta, c, _, ldc, step_c, count, *_ = rest
    assert [values_at(scalar, 1, FLOATS[kind])[0] for scalar in (alpha, beta)] == [1, 0]
    multiply(
        operand(op_a, a, kind, m, k, lda, count, step_a),
        operand(op_b, b, kind, k, n, ldb, count, step_b),
        operand(False, c, kind, m, n, ldc, count, step_c),
    )


def gemm(handle, op_a, op_b, m, n, k, alpha, a, kind, lda, b, _, ldb, beta, c, __, ldc, *rest):
    operands = (a, kind, lda, 0, b, kind, ldb, 0, beta, c, kind, ldc, 0, 1)
    gemm_strided(handle, op_a, op_b, m, n, k, alpha, *operands)


# cuSOLVER


def xsyevd(handle, parameters, job, upper, order, kind, address, leading, _, values, *rest):
    matrix = matrix_at(address, FLOATS[kind], order, order, leading)
    count_factorisation("eigh", matrix)
    values_at(values, order, FLOATS[kind])[:], matrix[:] = eigh(matrix, not upper)


class Typed:
    """The routines that have a version for each float type."""

    def __init__(self, dtype):
        self.dtype = dtype

    def _lapack(self, name, *args, **options):
        return scipy.linalg.get_lapack_funcs(name, dtype=self.dtype)(*args, **options)

    def _each(self, addresses, count, *shape):
        return [matrix_at(a, self.dtype, *shape) for a in addresses_at(addresses, count)]

    def gemmBatched(self, handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, count):
        left = np.stack(self._each(a, count, *((k, m) if op_a else (m, k)), lda))
        right = np.stack(self._each(b, count, *((n, k) if op_b else (k, n)), ldb))
        out = np.empty((count, m, n), self.dtype)
        multiply(left.mT if op_a else left, right.mT if op_b else right, out)
        for place, product in zip(self._each(c, count, m, n, ldc), out, strict=True):
            place[:] = product

    def syrk(self, handle, upper, transposed, n, k, alpha, a, lda, beta, c, ldc):
        assert [values_at(scalar, 1, self.dtype)[0] for scalar in (alpha, beta)] == [1, 0]
        left = matrix_at(a, self.dtype, *((k, n) if transposed else (n, k)), lda)
        left, out = left.T if transposed else left, matrix_at(c, self.dtype, n, n, ldc)
        factorisations.append(("syrk", n, k))
        count_call(left.nbytes + out.nbytes // 2)
        with np.errstate(all="ignore"):
            np.copyto(out, left @ left.T, where=np.tri(n, dtype=bool).T if upper else np.tri(n) > 0)

    def _cholesky(self, matrices, upper):
        count_factorisation("cholesky", np.stack(matrices))
        for matrix in matrices:
            matrix[:] = self._lapack("potrf", matrix, lower=not upper, clean=False)[0]

    def potrf(self, handle, upper, n, a, lda, *rest):
        self._cholesky([matrix_at(a, self.dtype, n, n, lda)], upper)

    def potrfBatched(self, handle, upper, n, a, lda, info, count):
        self._cholesky(self._each(a, count, n, n, lda), upper)

    def _lu(self, matrices, pivots):
        count_factorisation("lu", np.stack(matrices))
        pivots = values_at(pivots, len(matrices) * len(matrices[0]), np.int32)
        for matrix, own in zip(matrices, np.split(pivots, len(matrices)), strict=True):
            matrix[:], own[:], _ = self._lapack("getrf", matrix)

    def getrf(self, handle, m, n, a, lda, workspace, pivots, info):
        self._lu([matrix_at(a, self.dtype, m, n, lda)], pivots)

    def getrfBatched(self, handle, n, a, lda, pivots, info, count):
        self._lu(self._each(a, count, n, n, lda), pivots)

    def getrs(self, handle, transposed, n, k, a, lda, pivots, b, ldb, info):
        factors, right = matrix_at(a, self.dtype, n, n, lda), matrix_at(b, self.dtype, n, k, ldb)
        count_call(factors.nbytes + 2 * right.nbytes)
        right[:] = self._lapack(
            "getrs", factors, values_at(pivots, n, np.int32), right, transposed
        )[0]

    def getriBatched(self, handle, n, a, lda, pivots, c, ldc, info, count):
        factors, inverses = self._each(a, count, n, n, lda), self._each(c, count, n, n, ldc)
        count_call(2 * count * factors[0].nbytes)
        pivots = values_at(pivots, count * n, np.int32).reshape(count, n)
        for factor, own, inverse in zip(factors, pivots, inverses, strict=True):
            inverse[:] = self._lapack("getrs", factor, own, np.eye(n, dtype=self.dtype))[0]

    def geqrf(self, handle, m, n, a, lda, scales, *rest):
        matrix = matrix_at(a, self.dtype, m, n, lda)
        count_factorisation("qr", matrix)
        matrix[:], values_at(scales, min(m, n), self.dtype)[:], *_ = self._lapack("geqrf", matrix)

    def orgqr(self, handle, m, n, k, a, lda, scales, *rest):
        matrix = matrix_at(a, self.dtype, m, n, lda)
        count_call(2 * matrix.nbytes)
        matrix[:] = self._lapack("orgqr", matrix, values_at(scales, k, self.dtype))[0]

    def gesvd(self, handle, left_job, right_job, m, n, a, lda, values, u, ldu, vt, ldvt, *rest):
        assert m >= n and (chr(left_job), chr(right_job)) == ("O", "S")
        matrix, right = matrix_at(a, self.dtype, m, n, lda), matrix_at(vt, self.dtype, n, n, ldvt)
        count_factorisation("svd", matrix)
        matrix[:], values_at(values, n, self.dtype)[:], right[:] = svd(matrix)


# CuPy's own drivers for batches, which call cuSOLVER from compiled code


def for_each(function, stack):
    results = zip(*map(function, stack.reshape(-1, *stack.shape[-2:])), strict=True)
    return [np.stack(parts).reshape(stack.shape[:-2] + parts[0].shape) for parts in results]


def batched_eigh(stack, triangle, with_vectors):
    assert math.prod(stack.shape[:-2]) * JACOBI_WORKSPACE < MAX_WORKSPACE
    count_factorisation("eigh", stack)
    return tuple(map(on_device, for_each(eigh, on_host(stack))))


def batched_qr(stack, mode):
    count_factorisation("qr", stack, launches=math.prod(stack.shape[:-2]))
    result = np.linalg.qr(on_host(stack), mode)
    return on_device(result) if mode == "r" else tuple(map(on_device, result))


def batched_svd(stack, *rest):
    count_factorisation("svd", stack)
    left, values, right = for_each(jacobi_svd, on_host(stack))
    return on_device(left), on_device(values), on_device(right.mT)


# Thrust


def sort(dtype, address, keys, shape, descending=False):
    assert not descending
    values = values_at(address, math.prod(shape), dtype).reshape(shape)
    count_call(2 * values.nbytes)
    values.sort(kind="stable")


def argsort(dtype, order, address, keys, shape, descending=False):
    assert not descending
    values = values_at(address, math.prod(shape), dtype).reshape(shape)
    count_call(2 * values.nbytes)
    values_at(order, values.size, np.intp)[:] = values.argsort(kind="stable").ravel()


def module(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


def succeed(*args):
    return 1


def typed(*names, workspaces=False):
    routines = {}
    for letter, dtype in (("s", np.float32), ("d", np.float64)):
        routines |= {letter + name: getattr(Typed(dtype), name) for name in names}
    return routines | {f"{name}_bufferSize": succeed for name in routines if workspaces}


def install():
    from cupy_backends.cuda import libs

    libs.cublas = module(
        "cupy_backends.cuda.libs.cublas",
        **dict.fromkeys(["create", "destroy", "getPointerMode", "setPointerMode"], succeed),
        CUBLAS_POINTER_MODE_HOST=0,
        CUBLAS_OP_N=0,
        CUBLAS_OP_T=1,
        CUBLAS_OP_C=2,
        CUBLAS_FILL_MODE_LOWER=0,
        CUBLAS_FILL_MODE_UPPER=1,
        CUBLAS_GEMM_DEFAULT=-1,
        CUBLAS_GEMM_DEFAULT_TENSOR_OP=99,
        CUBLAS_COMPUTE_32F=68,
        CUBLAS_COMPUTE_32F_PEDANTIC=69,
        CUBLAS_COMPUTE_64F=70,
        CUBLAS_COMPUTE_64F_PEDANTIC=71,
        CUBLAS_COMPUTE_32F_FAST_TF32=77,
        gemmEx=gemm,
        gemmStridedBatchedEx=gemm_strided,
        getVersion=lambda handle: 120901,
        **typed("syrk", "gemmBatched", "getrfBatched", "getriBatched"),
    )
    libs.cusolver = module(
        "cupy_backends.cuda.libs.cusolver",
        **dict.fromkeys(["create", "destroy", "createParams", "destroyParams"], succeed),
        CUSOLVER_EIG_MODE_NOVECTOR=0,
        CUSOLVER_EIG_MODE_VECTOR=1,
        xsyevd=xsyevd,
        xsyevd_bufferSize=lambda *args: (8, 8),
        **typed(
            "potrf", "potrfBatched", "getrf", "getrs", "geqrf", "orgqr", "gesvd", workspaces=True
        ),
    )
    # Sparse matrices can be made and read, but any arithmetic by cuSPARSE fails.
    sparse = module("cupyx.cusparse", MatDescriptor=types.SimpleNamespace(create=succeed))
    drivers = module(
        "cupyx.cusolver",
        check_availability=succeed,
        syevj=batched_eigh,
        _geqrf_orgqr_batched=batched_qr,
        _gesvdj_batched=batched_svd,
        _gesvd_batched=batched_svd,
    )
    module("cupy.cuda.thrust", available=True, sort=sort, argsort=argsort)

    import cupyx

    cupyx.cusolver, cupyx.cusparse = drivers, sparse
