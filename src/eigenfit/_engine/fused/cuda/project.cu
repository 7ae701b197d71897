/* The standardised rows of x times a matrix, plus an offset. */

extern "C" BOUNDS(6) __global__ void project(
    const Matrix<X> x, const Matrix<Y> y, const Matrix<double> weights, const Index parts,
    const Matrix<T> shift, const Matrix<T> low, const Matrix<T> multiplier, const Matrix<T> matrix,
    const Matrix<T> offset, const Matrix<T> out)
{
    const Rows rows = {x, y, weights, (int)parts};
    const Index member = rows.member();
    for_each_tile(rows, {shift, low, multiplier}, [&](const Tile &tile) {
        for_each_image(tile, member, matrix, offset, [&](int row, int column, T image) {
            if (tile.first_row + row < out.rows)
                out.at(member, tile.first_row + row, column) = image;
        });
    });
}
