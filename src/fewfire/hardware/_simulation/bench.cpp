// The test bench for Verilator; amaranth_bench.py is the same bench, and verilator.py writes its input.
// Usage: bench LANES LATENCY STALL JITTER SEED < stimuli > recordings

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "Vfewfire_core.h"
#include "verilated.h"

namespace {

[[noreturn]] void fail(const char* reason) {
    std::fprintf(stderr, "%s\n", reason);
    std::exit(1);
}

template <class T>
std::vector<T> receive(size_t count) {
    std::vector<T> items(count);
    if (std::fread(items.data(), sizeof(T), count, stdin) != count) fail("the stimulus is cut short");
    return items;
}

template <class T>
void send(const std::vector<T>& items) {
    std::fwrite(items.data(), sizeof(T), items.size(), stdout);
}

struct Header { int64_t blocks, shifts[3], weight_words, entries, gradient_words, patience; };
struct Delta { int64_t index, value, blank, last, final; };
struct Reply { int64_t due; size_t address; };

class Bench {
public:
    Bench(size_t lanes, int64_t latency, double stall, double jitter, uint64_t seed)
        : lanes(lanes), latency(latency), stall(stall), jitter(jitter), random(seed) {
        core.command_valid = core.delta_valid = core.gradient_valid = core.reply_valid = 0;
        core.rst = 1;
        settle();
        tick();
        core.rst = 0;
    }

    // The three products of one sequence.
    void run(const Header& header) {
        auto contents = receive<int16_t>(header.weight_words * lanes);
        contents.resize(2 * contents.size());
        const auto deltas = receive<Delta>(header.entries);
        const auto deltas_after = receive<int64_t>(header.entries);
        const auto gradients = receive<int16_t>(header.gradient_words * lanes);
        const auto gradients_after = receive<int64_t>(header.gradient_words);

        std::vector<int16_t> sums;
        std::vector<int64_t> errors, summary;
        std::deque<Reply> replies;
        int64_t delta = 0, gradient = 0, sum_count = 0, error_count = 0, reads = 0, writes = 0, saturated = 0;

        for (int product = 0; product < 3; ++product) {
            command(product, header.blocks, header.shifts[product], product == 2 ? header.weight_words : 0);
            int64_t cycle = 1, progress = 1;
            while (!core.command_ready) {
                if (!core.delta_valid && delta < header.entries && deltas_after[delta] <= sum_count && !happens(jitter))
                    offer(deltas[delta++]);
                if (!core.gradient_valid && gradient < header.gradient_words &&
                    gradients_after[gradient] <= error_count && !happens(jitter)) {
                    core.gradient_valid = 1;
                    copy_word(&core.gradient_word, &gradients[gradient++ * lanes]);
                }
                core.sum_ready = !happens(jitter);
                if (core.sum_valid && core.sum_ready) {
                    sums.resize(sums.size() + lanes);
                    copy_word(&sums[sum_count++ * lanes], &core.sum_word);
                }
                core.error_ready = !happens(jitter);
                if (core.error_valid && core.error_ready) {
                    errors.insert(errors.end(), {core.error_index, static_cast<int16_t>(core.error_value)});
                    ++error_count;
                }
                core.request_ready = !happens(stall);
                if (core.request_valid && core.request_ready) {
                    const size_t address = core.request_address;
                    if (address * lanes >= contents.size()) fail("the core left its memory");
                    if (core.request_write) copy_word(&contents[address * lanes], &core.request_word);
                    else replies.push_back({cycle + latency, address});
                    ++(core.request_write ? writes : reads);
                    progress = cycle;
                }
                core.reply_valid = !replies.empty() && replies.front().due <= cycle && !happens(jitter);
                if (core.reply_valid) {
                    copy_word(&core.reply_word, &contents[replies.front().address * lanes]);
                    replies.pop_front();
                }
                settle();
                const bool delta_taken = core.delta_ready, gradient_taken = core.gradient_ready;
                tick();
                if (delta_taken) core.delta_valid = 0;
                if (gradient_taken) core.gradient_valid = 0;
                if (++cycle - progress > header.patience) fail("the core hangs");
            }
            summary.push_back(cycle);
            saturated |= core.saturated;
        }

        summary.insert(summary.end(), {reads, writes, saturated, sum_count, error_count});
        send(summary);
        send(sums);
        send(errors);
        send(std::vector<int16_t>(contents.begin() + contents.size() / 2, contents.end()));
    }

private:
    bool happens(double chance) { return chance > 0 && (random() >> 11) * 0x1p-53 < chance; }

    // The type of a port depends on its width; on a little-endian host all hold lane 0 first.
    void copy_word(void* to, const void* from) { std::memcpy(to, from, lanes * sizeof(int16_t)); }

    void settle() {
        core.clk = 0;
        core.eval();
    }

    void tick() {
        core.clk = 1;
        core.eval();
    }

    void command(int product, int64_t blocks, int64_t shift, int64_t base) {
        core.command_valid = 1;
        core.command_product = product;
        core.command_blocks = blocks;
        core.command_shift = shift;
        core.command_base = base;
        settle();
        tick();
        core.command_valid = 0;
        if (core.refused) fail("the core refused a command");
    }

    void offer(const Delta& delta) {
        core.delta_valid = 1;
        core.delta_index = delta.index;
        core.delta_value = delta.value;
        core.delta_blank = delta.blank;
        core.delta_last = delta.last;
        core.delta_final = delta.final;
    }

    Vfewfire_core core;
    const size_t lanes;
    const int64_t latency;
    const double stall, jitter;
    std::mt19937_64 random;
};

}  // namespace

int main(int argc, char** argv) {
    if (argc != 6) fail("usage: bench LANES LATENCY STALL JITTER SEED");
    Verilated::randReset(2);  // Memories start with random contents, as on a chip.
    Verilated::randSeed(1);
    Bench bench(std::atoi(argv[1]), std::atoll(argv[2]), std::atof(argv[3]), std::atof(argv[4]), std::atoll(argv[5]));
    for (Header header; std::fread(&header, sizeof header, 1, stdin) == 1;) bench.run(header);
}
