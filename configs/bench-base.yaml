# python -m benchmarks.step bench-base
# A shape to time, with the head that a plain transformer has: cosine regression alone.
model: {width: 768, layers: 12, heads: 12, experts: 16, expert_width: 1536,
        whiten: false, copy_path: false, rank_head: false, reranker: false, sample_head: false, endings: false}
loss: {squared: 0, cosine: 1, clustering: 0}
train: {rows: 128, row_length: 256, dropout: 0, precision: bfloat16}
mesh: {platform: gpu}
