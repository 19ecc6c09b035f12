//! Lines on a logarithmic axis, placed for the `chart` macro of `templates/parts.html`.

use crate::text::number;
use itertools::Itertools;
use serde::Serialize;

/// The most labels under the horizontal axis.
const MOST_LABELS: usize = 6;

#[derive(Serialize)]
pub struct Series {
    name: String,
    /// For each label: the value, and the lower and upper ends of its interval.
    values: Vec<[f64; 3]>,
}

impl Series {
    pub fn new(name: &str, values: impl Iterator<Item = [f64; 3]>) -> Series {
        Series { name: name.to_string(), values: values.collect() }
    }
}

/// Every position is a share of the plot's width or height.
#[derive(Serialize)]
pub struct Plot {
    title: String,
    places: Vec<f64>,
    labels: Vec<(f64, String)>,
    ticks: Vec<(f64, String)>,
    series: Vec<Series>,
}

impl Plot {
    pub fn new(title: &str, labels: Vec<String>, mut series: Vec<Series>) -> Plot {
        let all = series.iter().flat_map(|series| series.values.iter().flatten().copied());
        let range = all.filter(|value| value.is_normal() && *value > 0.0).minmax().into_option();
        let (least, most) = range.unwrap_or((1.0, 1.0));
        let (bottom, top) = ((least / 1.3).ln(), (most * 1.3).ln());
        let height = |value: f64| ((value.max(0.0).ln() - bottom) / (top - bottom)).clamp(0.0, 1.0);
        let digits: &[f64] = match most / least {
            ..3.0 => &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0],
            ..300.0 => &[1.0, 2.0, 5.0],
            _ => &[1.0],
        };
        let round = (-20..20).cartesian_product(digits).map(|(power, digit)| digit * 10f64.powi(power));
        let ticks = round.filter(|tick| (bottom..top).contains(&tick.ln())).map(|tick| (height(tick), number(tick)));
        series.iter_mut().flat_map(|series| &mut series.values).for_each(|values| *values = values.map(height));
        let places = (0..labels.len()).map(|index| (index as f64 + 0.5) / labels.len() as f64).collect_vec();
        let every = labels.len().div_ceil(MOST_LABELS).max(1);
        let labels = places.iter().copied().zip(labels).step_by(every).collect();
        Plot { title: title.to_string(), places, labels, ticks: ticks.collect(), series }
    }
}
