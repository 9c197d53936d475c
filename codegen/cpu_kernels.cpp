// The read and far kernels for the CPU. They take the same launches as the Triton kernels.
// Each works on one token at a time, so a row comes from memory once and then stays in the cache.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <sstream>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

enum Kind : int64_t { ABSENT, NUMBER, FLOAT32, FLOAT64, BFLOAT16, FLOAT16 };

// One argument or setting of a launch.
struct Value {
  Kind kind;
  void* data;
  double number;

  explicit operator bool() const { return kind != ABSENT; }

  template <class Use>
  void with_pointer(Use use) const {
    if (kind == FLOAT32) use(static_cast<float*>(data));
    if (kind == FLOAT64) use(static_cast<double*>(data));
    if (kind == BFLOAT16) use(static_cast<c10::BFloat16*>(data));
    if (kind == FLOAT16) use(static_cast<c10::Half*>(data));
  }
};

class Launch {
 public:
  Launch(const char* names, const Value* values) {
    std::istringstream words(names);
    for (std::string name; words >> name;) values_[name] = *values++;
  }

  Value operator[](const std::string& name) const {
    auto found = values_.find(name);
    return found == values_.end() ? Value{} : found->second;
  }

  int64_t count(const std::string& name) const { return (*this)[name].number; }

  // prefix0, prefix1, ...: `size` of them, or else up to the first that is absent.
  std::vector<Value> numbered(const std::string& prefix, size_t size = 0) const {
    std::vector<Value> found;
    for (Value next; (next = (*this)[prefix + std::to_string(found.size())]) || found.size() < size;)
      found.push_back(next);
    return found;
  }

 private:
  std::unordered_map<std::string, Value> values_;
};

// Sums in many lanes: the compiler vectorises that without reordering, so results repeat.
template <class Real, class Term>
Real sum(int64_t size, Term term) {
  constexpr int LANES = 32;
  Real lanes[LANES] = {};
  int64_t first = 0;
  for (; first + LANES <= size; first += LANES) {
#pragma omp simd
    for (int lane = 0; lane < LANES; ++lane) lanes[lane] += term(first + lane);
  }
  for (int lane = 0; first + lane < size; ++lane) lanes[lane] += term(first + lane);
  for (int half = LANES / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  return lanes[0];
}

// A row of `Real` to compute in, which loads from and stores to buffers of any dtype.
template <class Real>
class Row {
 public:
  explicit Row(int64_t size, Real value = 0) : lines_(size * sizeof(Real) / sizeof(Line) + 1), size_(size) {
    set([=](int64_t) { return value; });
  }
  Row(const Row& other) : Row(other.size_) {}

  Real operator[](int64_t i) const { return view_[i]; }
  const Real* data() const { return view_; }
  Real* own() { return lines_.data()->elements; }

  // An absent buffer leaves the row as it is. One of `Real` is viewed, not copied.
  const Real* load(const Value& buffer, int64_t row) {
    buffer.with_pointer([&](auto* from) {
      if constexpr (std::is_same_v<decltype(from), Real*>)
        view_ = from + row * size_;
      else
        set([from = from + row * size_](int64_t i) { return static_cast<Real>(from[i]); });
    });
    return view_;
  }

  template <class Element>
  const Real* set(Element element) {
    return write(own(), element);
  }

  // `set`, then `store`, in one pass where the buffer holds `Real`.
  template <class Element>
  void put(const Value& buffer, int64_t row, Element element) {
    const bool direct = buffer.kind == (sizeof(Real) == 4 ? FLOAT32 : FLOAT64);
    write(direct ? static_cast<Real*>(buffer.data) + row * size_ : own(), element);
    if (!direct) store(buffer, row);
  }

  const Real* add(Real factor, const Real* other) {
    return set([=, self = view_](int64_t i) { return self[i] + factor * other[i]; });
  }

  const Real* scale(Real factor, const Real* other) {
    return set([=](int64_t i) { return factor * other[i]; });
  }

  Real dot(const Real* other) const {
    return sum<Real>(size_, [=, self = view_](int64_t i) { return self[i] * other[i]; });
  }

  Real mean() const {
    return sum<Real>(size_, [self = view_](int64_t i) { return self[i]; }) / size_;
  }

  void store(const Value& buffer, int64_t row) const {
    buffer.with_pointer([&](auto* into) { std::copy_n(view_, size_, into + row * size_); });
  }

 private:
  struct alignas(64) Line {
    Real elements[64 / sizeof(Real)];
  };

  template <class Element>
  const Real* write(Real* into, Element element) {
    const int64_t size = size_;
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) into[i] = element(i);
    return view_ = into;
  }

  std::vector<Line> lines_;
  int64_t size_;
  const Real* view_;
};

// Cuts `size` items into `parts` runs, and gives `work` each part's number, start and end.
template <class Work>
void in_parts(int64_t size, int64_t parts, int threads, Work work) {
#pragma omp parallel for num_threads(threads) if (threads > 1 && parts > 1)
  for (int64_t part = 0; part < parts; ++part) work(part, size * part / parts, size * (part + 1) / parts);
}

// What the read's forward and backward kernels share.
template <class Real>
struct Read {
  const int64_t width;
  const Real scale;
  const bool centered;
  const Value far, far_lse, stats;
  Row<Real> query, gain, direction, multiplier;

  explicit Read(const Launch& launch)
      : width(launch.count("width")),
        scale(launch["scale"].number),
        centered(launch.count("centered")),
        far(launch["far"]),
        far_lse(launch["far_lse"]),
        stats(launch["stats"]),
        query(width),
        gain(width, 1),
        direction(width),
        multiplier(width, 1) {
    const Real *q = query.load(launch["query"], 0), *g = gain.load(launch["gain"], 0);
    direction.set([=](int64_t i) { return q[i] * g[i]; });
    const Real *weight = multiplier.load(launch["weight"], 0), offset = launch["weight_offset"].number;
    multiplier.set([=](int64_t i) { return weight[i] + offset; });
  }
};

enum Slot { LSE, NORM_RSTD, MEAN, RSTD, SCORE };  // of the statistics; the last two repeat for each source

template <class Real>
void read_forward(const Launch& launch, int threads) {
  const Read<Real> read(launch);
  const auto sources = launch.numbered("source"), addends = launch.numbered("addend");
  const Value summed = launch["summed"], raw = launch["raw"], normed = launch["normed"];
  const int64_t width = read.width, count = sources.size() + !addends.empty();
  const Real eps = launch["eps"].number, norm_eps = launch["norm_eps"].number;
  Row<Real> bias_row(width);
  const Real *bias = bias_row.load(launch["bias"], 0), *multiplier = read.multiplier.data();

  in_parts(launch.count("programs"), threads, threads, [&](int64_t, int64_t start, int64_t end) {
    std::vector<Row<Real>> values(count, Row<Real>(width));
    Row<Real> mixed(width), other(width), zeros(width), far_lse(1, -INFINITY), stats(2 * count + 3);
    Real* stat = stats.own();
    for (int64_t token = start; token < end; ++token) {
      for (size_t j = 0; j < sources.size(); ++j) values[j].load(sources[j], token);
      if (summed) {
        const Real* left = mixed.load(addends[0], token);
        const Real* right = addends.size() > 1 ? other.load(addends[1], token) : zeros.data();
        values.back().put(summed, token, [=](int64_t i) { return left[i] + right[i]; });
        values.back().load(summed, token);  // rounded, as later reads will see it
      }
      Real top = *far_lse.load(read.far_lse, token);
      for (int64_t j = 0; j < count; ++j) {
        stat[RSTD + 2 * j] = 1 / std::sqrt(values[j].dot(values[j].data()) / width + eps);
        stat[SCORE + 2 * j] = values[j].dot(read.direction.data()) * stat[RSTD + 2 * j];
        top = std::max(top, stat[SCORE + 2 * j]);
      }
      Real total = std::exp(far_lse[0] - top);
      for (int64_t j = 0; j < count; ++j) total += std::exp(stat[SCORE + 2 * j] - top);
      stat[LSE] = top + std::log(total);

      auto share = [&](Real score) { return std::exp(score - top) * read.scale / total; };
      mixed.scale(share(stat[SCORE]), values[0].data());
      for (int64_t j = 1; j < count; ++j) mixed.add(share(stat[SCORE + 2 * j]), values[j].data());
      if (read.far) mixed.add(share(far_lse[0]), other.load(read.far, token));
      mixed.store(raw, token);
      if (normed) {
        const Real* row = mixed.data();
        if (read.centered)
          mixed.set([=, mean = stat[MEAN] = mixed.mean()](int64_t i) { return row[i] - mean; });
        const Real rstd = stat[NORM_RSTD] = 1 / std::sqrt(mixed.dot(row) / width + norm_eps);
        mixed.put(normed, token, [=](int64_t i) { return row[i] * rstd * multiplier[i] + bias[i]; });
      }
      stats.store(read.stats, token);
    }
  });
}

template <class Real>
void read_backward(const Launch& launch, int threads) {
  const Read<Real> read(launch);
  const auto sources = launch.numbered("source"), d_sources = launch.numbered("d_source");
  const auto d_normed = launch.numbered("d_normed"), d_later = launch.numbered("d_later", sources.size());
  const Value d_raw = launch["d_raw"], d_far = launch["d_far"], d_far_lse = launch["d_far_lse"];
  const Value d_narrow = launch["d_narrow"], bias_share = launch["bias_share"];
  const int64_t width = read.width, count = sources.size();
  const Real *direction = read.direction.data(), *multiplier = read.multiplier.data();

  auto program = [&](int64_t number, int64_t start, int64_t end) {
    std::vector<Row<Real>> values(count, Row<Real>(width));
    Row<Real> mixed(width), unit(width), d_mixed(width), other(width), zeros(width), result(width);
    Row<Real> query_sum(width), weight_sum(width), bias_sum(width), stats(2 * count + 3), far_lse(1),
        d_lse(1);
    for (int64_t token = start; token < end; ++token) {
      const Real* stat = stats.load(read.stats, token);
      auto share = [&](Real score) { return std::exp(score - stat[LSE]); };
      const Real far_share = read.far ? share(*far_lse.load(read.far_lse, token)) : 0;
      const Real* mix = mixed.scale(share(stat[SCORE]), values[0].load(sources[0], token));
      for (int64_t j = 1; j < count; ++j)
        mixed.add(share(stat[SCORE + 2 * j]), values[j].load(sources[j], token));
      if (read.far) mixed.add(far_share, other.load(read.far, token));

      if (d_normed.empty()) {
        d_mixed.scale(read.scale, other.load(d_raw, token));
      } else {
        const Real rstd = stat[NORM_RSTD], mean = stat[MEAN], scale = read.scale;
        const Real* n = unit.set([=](int64_t i) { return (mix[i] * scale - mean) * rstd; });
        const Real* d_out = d_mixed.load(d_normed[0], token);
        for (size_t i = 1; i < d_normed.size(); ++i) d_out = d_mixed.add(1, other.load(d_normed[i], token));
        if (bias_share) bias_sum.add(1, d_out);
        weight_sum.set([=, so_far = weight_sum.data()](int64_t i) { return so_far[i] + d_out[i] * n[i]; });
        const Real* d_unit = d_mixed.set([=](int64_t i) { return d_out[i] * multiplier[i]; });
        const Real along = d_mixed.dot(n) / width, level = read.centered ? d_mixed.mean() : 0;
        d_mixed.set([=](int64_t i) { return (d_unit[i] - level - n[i] * along) * (scale * rstd); });
        if (d_raw) d_mixed.add(scale, other.load(d_raw, token));
      }

      const Real* d_mix = d_mixed.data();
      *d_lse.own() = 0;
      for (int64_t j = 0; j < count; ++j) {
        const Real *value = values[j].data(), own = share(stat[SCORE + 2 * j]), rstd = stat[RSTD + 2 * j];
        const Real d_score =
            own * sum<Real>(width, [=](int64_t i) { return d_mix[i] * (value[i] - mix[i]); });
        const Real d_dot = d_score * rstd, shrink = d_dot * stat[SCORE + 2 * j] * rstd / width;
        *d_lse.own() -= d_score;
        query_sum.add(d_dot, value);
        const Real* later = d_later[j] ? other.load(d_later[j], token) : zeros.data();
        result.put(d_sources[j], token, [=](int64_t i) {
          return own * d_mix[i] + d_dot * direction[i] - shrink * value[i] + later[i];
        });
      }
      result.store(d_narrow, token);
      if (read.far) result.put(d_far, token, [=](int64_t i) { return far_share * d_mix[i]; });
      d_lse.store(d_far_lse, token);
    }
    result.set([&](int64_t i) { return query_sum[i] * read.gain[i]; });
    result.store(launch["query_share"], number);
    result.set([&](int64_t i) { return query_sum[i] * read.query[i]; });
    result.store(launch["gain_share"], number);
    weight_sum.store(launch["weight_share"], number);
    bias_sum.store(bias_share, number);
  };
  in_parts(launch.count("tokens"), launch.count("programs"), threads, program);
}

template <class Real>
void sum_shares(const Launch& launch, int) {
  const auto shares = launch.numbered("share"), totals = launch.numbered("total");
  for (size_t i = 0; i < shares.size(); ++i) {
    Row<Real> total(launch.count("columns")), share(total);
    for (int64_t row = 0, rows = launch.count("rows"); row < rows; ++row)
      total.add(1, share.load(shares[i], row));
    total.store(totals[i], 0);
  }
}

template <class Real>
void mix_forward(const Launch& launch, int threads) {
  const auto sources = launch.numbered("source"), fars = launch.numbered("far"),
             so_far = launch.numbered("so_far");
  const int64_t width = launch.count("width"), reads = fars.size(), all = launch.count("all_sources");
  const Real* weights = static_cast<Real*>(launch["weights"].data) + launch.count("first_source");

  in_parts(launch.count("programs") / launch.count("chunks"), threads, threads,
           [&](int64_t, int64_t start, int64_t end) {
             std::vector<Row<Real>> values(sources.size(), Row<Real>(width));
             Row<Real> mixed(width), other(width);
             for (int64_t token = start; token < end; ++token) {
               for (size_t j = 0; j < sources.size(); ++j) values[j].load(sources[j], token);
               for (int64_t read = 0; read < reads; ++read) {
                 const Real* shares = weights + (token * reads + read) * all;
                 mixed.scale(shares[0], values[0].data());
                 for (size_t j = 1; j < sources.size(); ++j) mixed.add(shares[j], values[j].data());
                 if (!so_far.empty()) mixed.add(1, other.load(so_far[read], token));
                 mixed.store(fars[read], token);
               }
             }
           });
}

template <class Real>
void mix_backward(const Launch& launch, int threads) {
  const auto sources = launch.numbered("source"), d_sources = launch.numbered("d_source");
  const auto d_fars = launch.numbered("d_far"), d_later = launch.numbered("d_later", sources.size());
  const int64_t width = launch.count("width"), reads = d_fars.size(), all = launch.count("all_sources");
  const Real* weights = static_cast<Real*>(launch["weights"].data) + launch.count("first_source");
  Real* d_weights = static_cast<Real*>(launch["d_weights"].data) + launch.count("first_source");

  in_parts(launch.count("tokens"), threads, threads, [&](int64_t, int64_t start, int64_t end) {
    std::vector<Row<Real>> gradients(reads, Row<Real>(width));
    Row<Real> value(width), d_value(width), other(width);
    for (int64_t token = start; token < end; ++token) {
      for (int64_t read = 0; read < reads; ++read) gradients[read].load(d_fars[read], token);
      for (size_t j = 0; j < sources.size(); ++j) {
        value.load(sources[j], token);
        for (int64_t read = 0; read < reads; ++read) {
          const int64_t pair = (token * reads + read) * all + j;
          d_weights[pair] = value.dot(gradients[read].data());
          if (read)
            d_value.add(weights[pair], gradients[read].data());
          else
            d_value.scale(weights[pair], gradients[read].data());
        }
        if (d_later[j]) d_value.add(1, other.load(d_later[j], token));
        d_value.store(d_sources[j], token);
      }
    }
  });
}

}  // namespace

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C"
#endif

#define KERNEL(name)                                                                              \
  EXPORT void attnres_##name(const char* names, const void* values, int is_double, int threads) { \
    const Launch launch(names, static_cast<const Value*>(values));                                \
    is_double ? name<double>(launch, threads) : name<float>(launch, threads);                     \
  }

KERNEL(read_forward)
KERNEL(read_backward)
KERNEL(sum_shares)
KERNEL(mix_forward)
KERNEL(mix_backward)
