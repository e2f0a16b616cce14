"""List the most anomalous rows of a table, each with the column that contributes most to its score.

python examples/table_to_anomalies.py sales.csv
"""

import sys

import fx


def main(path):
    table = fx.read(path)  # Identifier columns are excluded. Missing values are imputed later.
    batch = table.collect()
    # Outliers inflate the variances and so hide each other. Fit again without the 5% of the rows
    # that have the highest scores.
    model = fx.Model.of(fx.TablePreparation(), fx.PCA(0.9, standardize=True, missing="em"))
    scores = model.fit(table).score_anomalies(table).anomaly_score
    model.fit(batch.values[scores <= scores.quantile(0.95)])
    contributions = model.explain_anomalies(table)
    for index, score in contributions.sum(axis=1).nlargest(5).items():
        column = contributions.loc[index].idxmax()
        cell_value = batch.values[column].iloc[index]
        row_number = batch.numbers[index]
        print(f"Row {row_number}: score {score:.3g}, most of all in {column} ({cell_value})")


if __name__ == "__main__":
    main(sys.argv[1])
