/* Each query's k best items, in a heap with the worst on top. */
#include "passes/internal.h"

enum { GROUP_SCORES = 32 }; /* scores are compared so many at once, since few beat the worst that is kept */

static inline bool is_worse(float score, int64_t id, float other_score, int64_t other_id) {
    return score < other_score || (score == other_score && id > other_id);
}

static void replace_worst(float *scores, int64_t *ids, uint64_t size, float score, int64_t id) {
    uint64_t at = 0;
    for (uint64_t child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && is_worse(scores[child + 1], ids[child + 1], scores[child], ids[child]);
        if (!is_worse(scores[child], ids[child], score, id)) break;
        scores[at] = scores[child];
        ids[at] = ids[child];
    }
    scores[at] = score;
    ids[at] = id;
}

void fdb_keep_best(const float *scores, uint64_t query_count, uint64_t count, int64_t first_id, uint64_t k,
                   float *best_scores, int64_t *best_ids) {
    for (; query_count--; scores += count, best_scores += k, best_ids += k) {
        for (uint64_t first = 0; first < count; first += GROUP_SCORES) {
            if (first + GROUP_SCORES <= count) {
                int better = 0;
                for (unsigned i = 0; i < GROUP_SCORES; i++) better -= -(scores[first + i] > *best_scores);
                if (!better) continue;
            }
            for (uint64_t i = first; i < min_u64(first + GROUP_SCORES, count); i++)
                if (scores[i] > *best_scores) replace_worst(best_scores, best_ids, k, scores[i], first_id + (int64_t)i);
        }
    }
}

void fdb_sort_best(uint64_t query_count, uint64_t k, float *best_scores, int64_t *best_ids) {
    for (; query_count--; best_scores += k, best_ids += k) {
        for (uint64_t size = k - 1; size; size--) {
            float score = best_scores[size];
            int64_t id = best_ids[size];
            best_scores[size] = *best_scores;
            best_ids[size] = *best_ids;
            replace_worst(best_scores, best_ids, size, score, id);
        }
    }
}
