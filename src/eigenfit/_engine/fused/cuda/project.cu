/* The standardised rows of x times a matrix, plus an offset. */

extern "C" BOUNDS(6) __global__ void project(
    const Matrix<X> x, const Matrix<Y> y, const Matrix<double> weights, const Index parts,
    const Matrix<T> shift, const Matrix<T> low, const Matrix<T> multiplier, const Matrix<T> matrix,
    const Matrix<T> offset, const Matrix<T> out)
{
    for_each_tile({x, y, weights, (int)parts}, {shift, low, multiplier}, [&](const Tile &tile) {
        for_each_image(tile, matrix, offset, [&](int row, int column, T image) {
            if (tile.first_row + row < out.rows)
                out.at(tile.member, tile.first_row + row, column) = image;
        });
    });
}
