// How attention for single tokens is shared out. plan.cu writes this once a step, and attend.cu and merge.cu read it.

constexpr int TILE = 16;

// Some of the cached tokens that one row of the batch attends to. A request of -1 marks a span that is not in use.
struct __align__(16) Span {
  int row;  // or its complement, where the row has other spans too
  int request, begin, end;
};
struct __align__(8) RowSpans {
  int first, count;
};
