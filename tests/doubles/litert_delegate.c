/* A LiteRT delegate that takes every RELU, and computes it with the interpreter's own kernel.
 * Its option max_batch makes it refuse larger batches without a word, as an accelerator's may.
 * The structures mirror the starts of those in LiteRT's C interface. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define RELU 19
#define MAX_NODES 256

typedef struct { int size, data[MAX_NODES]; } Ints;
typedef struct { Ints *inputs; void *rest[9]; } Node;
typedef struct { int type; void *data; Ints *dims; } Tensor;
typedef struct Context Context;
typedef struct Delegate Delegate;
typedef int (*Step)(Context *, Node *);

typedef struct {
    void *(*init)(Context *, const char *, size_t);
    void (*free)(Context *, void *);
    Step prepare, invoke;
    void *profiling;
    int32_t code;
    const char *name;
    void *rest[8];
} Kernel;

struct Context {
    size_t tensor_count;
    int (*plan)(Context *, Ints **);
    Tensor *tensors;
    void *unused[4];
    int (*node)(Context *, int, Node **, Kernel **);
    int (*replace)(Context *, Kernel, const Ints *, Delegate *);
};

struct Delegate { intptr_t max_batch; int (*prepare)(Context *, Delegate *); void *rest[8]; };
typedef struct { Delegate *delegate; Ints *nodes; } Order;
typedef struct { int size; Node nodes[MAX_NODES]; Step prepare, invoke; } Part;

static void *make_part(Context *context, const char *order, size_t length) {
    Ints *taken = ((Order *)order)->nodes;
    Part *part = calloc(1, sizeof(Part));
    for (; part->size < taken->size; part->size++) {
        Node *node;
        Kernel *kernel;
        context->node(context, taken->data[part->size], &node, &kernel);
        part->nodes[part->size] = *node;
        part->prepare = kernel->prepare;
        part->invoke = kernel->invoke;
    }
    return part;
}

static void free_part(Context *context, void *part) { free(part); }
static Part *part_of(Node *node) { return node->rest[3]; }

static int each(Context *context, Part *part, Step step) {
    int status = 0;
    for (int index = 0; index < part->size; index++) status |= step(context, &part->nodes[index]);
    return status;
}

static int prepare(Context *context, Node *node) { return each(context, part_of(node), part_of(node)->prepare); }
static int invoke(Context *context, Node *node) { return each(context, part_of(node), part_of(node)->invoke); }

static int take(Context *context, Delegate *delegate) {
    Ints *plan, taken = {0};
    context->plan(context, &plan);
    /* In the tests' models, the first tensor is an input. */
    if (context->tensors->dims->data[0] > delegate->max_batch) return 0;
    for (int index = 0; index < plan->size; index++) {
        Node *node;
        Kernel *kernel;
        context->node(context, plan->data[index], &node, &kernel);
        if (kernel->code == RELU) taken.data[taken.size++] = plan->data[index];
    }
    return context->replace(context, (Kernel){make_part, free_part, prepare, invoke, .name = "Double"}, &taken, delegate);
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, int count, void (*report)(const char *)) {
    if (count > 1 || (count && strcmp(keys[0], "max_batch"))) {
        report("the double has no such option");
        return NULL;
    }
    Delegate *delegate = calloc(1, sizeof(Delegate));
    *delegate = (Delegate){count ? atoi(values[0]) : INT32_MAX, take};
    return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
