//! Where a line chart's points and ticks go, on linear axes that start at zero.

use serde::Serialize;

/// The area within the axes, as the template has it.
const SIZE: [f64; 2] = [400.0, 200.0];
const STEPS_MAX: f64 = 5.0;

#[derive(Serialize)]
pub struct Series {
    pub colour: &'static str,
    pub dashed: bool,
    pub points: Vec<[f64; 2]>,
}

/// In pixels from the top left corner.
#[derive(Serialize)]
pub struct Plot {
    title: &'static str,
    series: Vec<Series>,
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
}

impl Plot {
    pub fn new(title: &'static str, mut series: Vec<Series>) -> Self {
        let [x, y] = [0, 1].map(|axis| {
            let values = series.iter().flat_map(|series| &series.points).map(|point| point[axis]);
            Axis::up_to(values.fold(0.0, f64::max))
        });
        let across = |value| (x.share(value) * SIZE[0]).round();
        let down = |value| ((1.0 - y.share(value)) * SIZE[1]).round();
        for series in &mut series {
            series.points.sort_by(|a, b| a[0].total_cmp(&b[0]));
            series.points.iter_mut().for_each(|point| *point = [across(point[0]), down(point[1])]);
        }
        Self { title, series, x_ticks: x.ticks(across), y_ticks: y.ticks(down) }
    }
}

struct Axis {
    /// 1, 2 or 5 times a power of ten.
    step: f64,
    steps: u8,
}

impl Axis {
    fn up_to(most: f64) -> Self {
        let most = if most.is_normal() { most } else { 1.0 };
        let power = 10_f64.powf((most / STEPS_MAX).log10().floor());
        let factor = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power * STEPS_MAX >= most);
        let step = factor.unwrap_or(10.0) * power;
        Self { step, steps: (most / step).ceil() as u8 }
    }

    fn share(&self, value: f64) -> f64 {
        value / (self.step * f64::from(self.steps))
    }

    fn ticks(&self, place: impl Fn(f64) -> f64) -> Vec<(f64, String)> {
        let values = (0..=self.steps).map(|index| self.step * f64::from(index));
        values.map(|value| (place(value), (value as f32).to_string())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn points_are_ordered_by_load_and_placed_on_round_axes() {
        let points = vec![[32.0, 0.3], [8.0, 0.15]];
        let plot = Plot::new("", vec![Series { colour: "", dashed: false, points }]);
        let labels = |ticks: &[(f64, String)]| {
            ticks.iter().map(|tick| &*tick.1).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(labels(&plot.x_ticks), "0 10 20 30 40");
        assert_eq!(labels(&plot.y_ticks), "0 0.1 0.2 0.3");
        assert_eq!(plot.series[0].points, [[80.0, 100.0], [320.0, 0.0]]);
        assert_eq!(labels(&Plot::new("", Vec::new()).y_ticks), "0 0.2 0.4 0.6 0.8 1");
    }
}
