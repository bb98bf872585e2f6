/* The layers of Llama and its kin, so that a step leaves Python once, and not for each operation. */
#include "kernels.h"

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *head_norms; /* [heads + kv_heads, dim], or null */
    Matrix qkv, out, gate, up, down;
} Layer;

typedef struct {
    Shape shape;
    const Layer *layers;
    float eps, query_scale, residual_scale;
} Decoder;

/* Each has a row for each of the step's. */
typedef struct {
    float *x, *heads;
    float *normed, *attended, *inner; /* only room to work in */
} Activations;

/* From `x` to `heads`, whose keys and values go into the pages. */
static void project(const Decoder *d, const Step *step, const Activations *a, i64 index, const float *cos,
                    const float *sin) {
    const Layer *layer = &d->layers[index];
    const Shape *s = &d->shape;
    rms_norm(a->normed, a->x, step->rows, layer->qkv.inputs, layer->attention_norm, d->eps, step->threads);
    matmul(a->heads, a->normed, step->rows, &layer->qkv, ASSIGN, 1, step->threads);
#pragma omp parallel for num_threads(step->threads) if (step->rows * layer->qkv.outputs * LANES > SHARED_WORK)
    for (i64 r = 0; r < step->rows; r++) {
        float *row = a->heads + r * layer->qkv.outputs;
        for (i64 h = 0; h < s->heads + s->kv_heads; h++) {
            float *head = row + h * s->dim;
            if (layer->head_norms) rms_norm(head, head, 1, s->dim, layer->head_norms + h * s->dim, d->eps, 1);
            rotate(head, s->dim, cos + r * s->dim / 2, sin + r * s->dim / 2, h < s->heads ? d->query_scale : 1);
        }
        write_pages(row + s->heads * s->dim, s, step, index, r);
    }
}

/* Adds a layer's attention and its MLP to `x`. */
void mix(const Decoder *d, const Step *step, const Activations *a, i64 index) {
    const Layer *layer = &d->layers[index];
    i64 rows = step->rows, threads = step->threads;
    paged_attention(a->attended, a->heads, &d->shape, step, index);
    matmul(a->x, a->attended, rows, &layer->out, ADD, d->residual_scale, threads);
    rms_norm(a->normed, a->x, rows, layer->gate.inputs, layer->mlp_norm, d->eps, threads);
    matmul(a->inner, a->normed, rows, &layer->gate, ASSIGN, 1, threads);
    matmul(a->inner, a->normed, rows, &layer->up, GATE, 1, threads);
    matmul(a->x, a->inner, rows, &layer->down, ADD, d->residual_scale, threads);
}

/* All but the last layer's `mix`, which matters only to the rows that are sampled. */
void write_state(const Decoder *d, const Step *step, const Activations *a, const float *cos, const float *sin) {
    for (i64 index = 0; index < d->shape.layers; index++) {
        project(d, step, a, index, cos, sin);
        if (index + 1 < d->shape.layers) mix(d, step, a, index);
    }
}
