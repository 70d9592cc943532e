// How TMA brings an operand's rows. When many SMs ask, a row past the tensor's end takes it several
// times as long as a real one, so the last box is cut short. The rest of its tile holds whatever it
// held before: the sums of those rows are never stored.
#pragma once

#include "hw/hw.cuh"

namespace tilesieve::gemm::sm90 {

struct Box {
  int row;
  int rows;
  bool is_short;
};

// The same for b and up.
struct Boxes {
  int pitch = 0;  // the rows of a tile that one box stands for
  int rows = 0;   // fewer where the operand has fewer
  int last_row = 0;
  int last_rows = 0;

  static Boxes over(int operand_rows, int pitch) {
    const int last_row = (operand_rows - 1) / pitch * pitch;
    return {pitch, min_of(pitch, operand_rows), last_row, operand_rows - last_row};
  }

  // An expert's boxes start anywhere, so TMA fills in what the very last ones lack.
  static Boxes anywhere_in(int operand_rows, int pitch) {
    const int rows = min_of(pitch, operand_rows);
    return {pitch, rows, operand_rows, rows};
  }

  [[nodiscard]] TS_HOST_DEVICE bool end_short() const { return last_rows < rows; }

  // A box that lies wholly past the end repeats the last. Without any bytes from a block, the
  // others of its cluster could run a lap ahead of it.
  [[nodiscard]] TS_DEVICE Box from(int row) const {
    const bool is_short = row >= last_row && end_short();
    return {min_of(row, last_row), is_short ? last_rows : rows, is_short};
  }

  // Of one box, or of two in a row.
  [[nodiscard]] TS_DEVICE int rows_from(int row, int count) const {
    return from(row).rows + (count > 1 ? from(row + pitch).rows : 0);
  }
};

struct BoxMaps {
  hw::TensorMap whole{};
  hw::TensorMap last{};  // only if the boxes end short

  TS_DEVICE void prefetch(const Boxes& boxes) const {
    hw::prefetch_tensor_map(whole);
    if (boxes.end_short()) hw::prefetch_tensor_map(last);
  }
};

}  // namespace tilesieve::gemm::sm90
