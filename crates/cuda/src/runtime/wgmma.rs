//! Writes `wgmma.cuh`. The instruction lists each accumulator register, so every width needs its
//! own wrapper, which the preprocessor cannot spell.

/// The wrappers that `hopper.cuh` describes, for matmuls with these numbers of columns.
pub fn header(widths: &[usize]) -> String {
    let mut widths = widths.to_vec();
    widths.dedup();
    widths.into_iter().map(wrappers).collect()
}

fn wrappers(width: usize) -> String {
    let count = width / 2;
    let list = |item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
    let (names, outputs) = (list(|i| format!("%{i}")), list(|i| format!("\"+f\"(d[{i}])")));
    let kinds =
        ["k16.f32.bf16.bf16", "k32.f32.e4m3.e4m3", r#"k16.f32" ATTENTION_TYPE ATTENTION_TYPE ""#];
    let [product, fp8_product, attention] =
        kinds.map(|kind| format!("wgmma.mma_async.sync.aligned.m64n{width}{kind} {{{names}}}"));
    let [i0, i1, i2, i3, i4, i5, i6] = std::array::from_fn(|i| count + i);
    format!(
        r#"
template <bool IS_FP8, bool ACCUMULATES>
DEVICE void wgmma(float (&d)[{count}], u64 a, u64 b) {{
    if constexpr (IS_FP8) asm volatile("{fp8_product}, %{i0}, %{i1}, %{i2}, 1, 1;" : {outputs} : "l"(a), "l"(b), "n"((int)ACCUMULATES));
    else asm volatile("{product}, %{i0}, %{i1}, %{i2}, 1, 1, 0, 0;" : {outputs} : "l"(a), "l"(b), "n"((int)ACCUMULATES));
}}

template <int TRANSPOSED = 0>
DEVICE void wgmma(float (&d)[{count}], u64 a, u64 b, bool accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{i2}, 0;"
                 "{attention}, %{i0}, %{i1}, p, 1, 1, 0, %{i3}; }}"
                 : {outputs}
                 : "l"(a), "l"(b), "r"((u32)accumulate), "n"(TRANSPOSED));
}}

template <int TRANSPOSED>
DEVICE void wgmma(float (&d)[{count}], const u32 (&a)[4], u64 b, bool accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{i5}, 0;"
                 "{attention}, {{%{i0}, %{i1}, %{i2}, %{i3}}}, %{i4}, p, 1, 1, %{i6}; }}"
                 : {outputs}
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((u32)accumulate),
                   "n"(TRANSPOSED));
}}
"#
    )
}
