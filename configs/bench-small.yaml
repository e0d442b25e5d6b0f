# python -m benchmarks.step bench-small
# A shape to time, with the head that a plain transformer has: cosine regression alone.
model: {width: 256, layers: 4, heads: 4, experts: 8, expert_width: 512,
        whiten: false, copy_path: false, rank_head: false, reranker: false, sample_head: false, endings: false}
loss: {squared: 0, cosine: 1, clustering: 0}
train: {rows: 16, row_length: 128, dropout: 0}
